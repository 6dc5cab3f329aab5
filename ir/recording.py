"""Runs a user's formula once, on stand-ins, and keeps what it did.

So a later change to a variable that it reads has no effect, a lambda pickles, and what no kernel could compute is
refused where it is written.
"""

import copy
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from dynfuse.ir.errors import Error, require
from dynfuse.ir.maths import Formula, Maths, Operand

_FUNCTIONS = [name for name in vars(Maths) if not name.startswith("_")]
_REFLECTED = ("add", "sub", "mul", "truediv", "lshift", "rshift", "and", "or", "xor")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "pow")


class _Earlier(NamedTuple):
    """The operands are numbered first, and then the steps' results."""

    number: int


class _Step(NamedTuple):
    function: str  # one of `m`'s, or an operator such as "__add__"
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Recording:
    """A formula that does the same steps again."""

    name: str
    steps: tuple[_Step, ...]
    result: Any

    def __call__(self, m: Maths, *operands: Operand) -> Operand:
        values = list(operands)

        def found(x: Any) -> Any:
            return values[x.number] if isinstance(x, _Earlier) else x

        for name, arguments, keywords in self.steps:
            function = getattr(operator if name.startswith("__") else m, name)
            values.append(function(*map(found, arguments), **{key: found(x) for key, x in keywords.items()}))
        return found(self.result)


class _Recorder:
    """Stands in for `m`."""

    def __init__(self, operands: int) -> None:
        self._operands, self._steps = operands, list[_Step]()

    def __getattr__(self, name: str) -> Callable[..., "_Tensor"]:
        require(name in _FUNCTIONS, f"there is no m.{name}; use one of {', '.join(_FUNCTIONS)}")
        return partial(self._record, name)

    def _kept(self, x: Any) -> Any:
        if not isinstance(x, _Tensor):
            return copy.deepcopy(x)
        require(x._recorder is self, "a formula cannot use a value from another formula")
        return _Earlier(x._number)

    def _record(self, name: str, /, *arguments: Any, **keywords: Any) -> "_Tensor":
        named = {key: self._kept(x) for key, x in keywords.items()}
        self._steps.append(_Step(name, tuple(map(self._kept, arguments)), named))
        return _Tensor(self, self._operands + len(self._steps) - 1)


class _Tensor:
    """Has the operators of a kernel's values, and no value."""

    __array_ufunc__ = None

    def __init__(self, recorder: _Recorder, number: int) -> None:
        self._recorder, self._number = recorder, number

    def __bool__(self) -> bool:
        raise Error("a formula cannot branch on a tensor's value; use m.where, and & or | between comparisons")


def _recorded(name: str, order: int = 1) -> Callable[..., _Tensor]:
    return lambda *operands: operands[0]._recorder._record(name, *operands[::order])


for _name in (*_REFLECTED, *_OTHERS):
    setattr(_Tensor, f"__{_name}__", _recorded(f"__{_name}__"))
for _name, _function in {**{name: f"__{name}__" for name in _REFLECTED}, "pow": "pow"}.items():
    setattr(_Tensor, f"__r{_name}__", _recorded(_function, order=-1))


def record(formula: Formula, operands: int) -> Recording:
    recorder = _Recorder(operands)
    try:
        result = formula(recorder, *(_Tensor(recorder, number) for number in range(operands)))
    except (TypeError, AttributeError) as problem:
        raise Error(
            f"a formula takes m and each operand, and uses only operators and m's functions: {problem}"
        ) from problem
    require(isinstance(result, _Tensor | Real), f"a formula must return one value, not {type(result).__name__}")
    name = getattr(formula, "__name__", "")
    return Recording(
        name if name.isascii() and name.isidentifier() else "map", (*recorder._steps,), recorder._kept(result)
    )
