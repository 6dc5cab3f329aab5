"""The one harness: a compiled example against the reference, with no failing element."""

from dataclasses import replace

import numpy as np
from example import side_by_side
from guards import guarded, run_sanitized
from tolerances import estimates

import dynfuse as df
from dynfuse.ir.components.views import View

THREADS = (2, 3, 7)


class Mismatch(AssertionError):
    def __init__(self, problems):
        super().__init__("\n".join(f"output {name!r}: {problem}" for name, problem in problems.items()))
        self.problems = problems


def check(example, target="cpu", fuse=(True, False), threads=THREADS):
    """Fused and not, it must match the reference and give the same bits on any number of threads."""
    for fused in np.ravel(fuse).tolist():
        shown = example if fused else exposed(example)
        model = compiled(shown, target, fused)
        results = run(model, shown)
        problems = differences(shown, results)
        for count in () if target.startswith("opencl") else threads:
            for name, result in run(df.Model(finely_split(model.program), count), shown, at_end=False).items():
                if not np.array_equal(result, results[name], equal_nan=True):
                    problems.setdefault(name, f"{count} threads do not give what one does")
        if problems:
            raise Mismatch({name: f"{problem} ({target}, fuse={fused})" for name, problem in problems.items()})


def check_sanitized(example, target="cpu", fuse=True):
    program = df.generate(example, target, fuse=fuse, **example.options)
    if problems := differences(example, run_sanitized(program, example.arrays)):
        raise Mismatch(problems)


def compiled(example, target, fuse=True):
    return df.compile(example, target=target, threads=1, fuse=fuse, **example.options)


def exposed(example):
    """With every computed tensor as an output, so that each component is judged on the very inputs that it had."""
    example = side_by_side([example])
    example.outputs = {name.partition("/")[2]: x for name, x in example.outputs.items()}
    for x in example.live():
        if x.component and not isinstance(x.component, View) and x not in example.outputs.values():
            example.output(x, f"{x.name.partition('/')[2]} (inner)")
    return example


def finely_split(program):
    """Small kernels would otherwise stay on one thread."""
    return replace(program, kernels=tuple(replace(kernel, minimum_workload=(1, 1)) for kernel in program.kernels))


def run(model, example, at_end=True):
    """Every array touches a guard page. Outputs are marked, since fresh memory may hold the last run's right answer."""
    inputs = {name: guarded(array, at_end) for name, array in example.arrays.items()}
    return model.run(inputs, out={x.name: guarded(np.full(x.shape, 91, x.dtype), at_end) for x in model.outputs})


def differences(example, results):
    """What is wrong with each output that is wrong."""
    expected, problems = estimates(example, results), {}
    for name, x in example.outputs.items():
        actual, wanted, tolerance = results[name], expected[x].value, expected[x].tolerance
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            problems[name] = f"it is {actual.dtype}{list(actual.shape)}, not {x.type}"
            continue
        with np.errstate(all="ignore"):
            near = (np.abs(actual.astype(np.float64) - wanted) <= tolerance) & (tolerance > 0)
        right = (actual == wanted) | near | np.isinf(tolerance) | (np.isnan(actual) & np.isnan(wanted))
        if not right.all():
            wrong = np.argwhere(~np.atleast_1d(right))
            first = tuple(wrong[0].tolist())[: actual.ndim]
            problems[name] = (
                f"{len(wrong)} of {actual.size} elements of {x.component.kind if x.component else 'input'} {x.type} "
                f"are wrong, within {wrong.min(0).tolist()} to {wrong.max(0).tolist()}; at {list(first)} it is "
                f"{actual[first]}, not {wanted[first]} ± {tolerance[first]:.2g}"
            )
    return problems
