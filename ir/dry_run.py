"""Runs a user's formula on stand-ins, so that what no kernel could compute is refused where it is written."""

from collections.abc import Callable
from numbers import Real

from dynfuse.ir.errors import Error, require
from dynfuse.ir.maths import Formula, Maths

_FUNCTIONS = [name for name in vars(Maths) if not name.startswith("_")]
_REFLECTED = ("add", "sub", "mul", "truediv", "lshift", "rshift", "and", "or", "xor")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "pow")


class _Tensor:
    """Has the operators of a kernel's values, and no value."""

    __array_ufunc__ = None

    def __bool__(self) -> bool:
        raise Error("it cannot branch on a tensor's value; use m.where, and & or | between comparisons")


def _any_operation(*operands: object, **named: object) -> _Tensor:
    return _Tensor()


for _name in (*_REFLECTED, *(f"r{name}" for name in _REFLECTED), *_OTHERS):
    setattr(_Tensor, f"__{_name}__", _any_operation)


class _Maths:
    def __getattr__(self, name: str) -> Callable[..., _Tensor]:
        require(name in _FUNCTIONS, f"there is no m.{name}; use one of {', '.join(_FUNCTIONS)}")
        return _any_operation


def check_formula(formula: Formula, operands: int) -> None:
    try:
        result = formula(_Maths(), *(_Tensor() for _ in range(operands)))
    except (TypeError, AttributeError) as problem:
        raise Error(
            f"a formula takes m and each operand, and uses only operators and m's functions: {problem}"
        ) from problem
    require(isinstance(result, _Tensor | Real), f"a formula must return one value, not {type(result).__name__}")
