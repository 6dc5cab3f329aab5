"""A long run of generated graphs: `python tests/fuzz.py --seed 1 --count 1000 --targets cpu,neon,opencl`.

It goes on after a failure, and prints each distinct one shrunk, as a script.
"""

import contextlib
import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
from comparison import Mismatch, check, check_sanitized
from example import side_by_side
from graphs import build, draw_script, run_lines

import dynfuse as df
from dynfuse.ir.types import is_float

VARIABLE = re.compile(r"\bt\d+\b")
TIMEOUT = 600


@dataclass(frozen=True)
class Trial:
    target: str
    fuse: bool
    precision: str | None
    sanitized: bool


@dataclass(frozen=True)
class Failure:
    kind: str  # the same for failures that probably have one cause
    message: str
    culprits: frozenset[int] = frozenset()  # the scripts with wrong results


def failure_of(scripts, trial):
    """In a process of its own, since the failure may be a crash or a hang."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=lambda: sender.send(_try(scripts, trial)))
    worker.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIMEOUT) else Failure("hang", f"no result in {TIMEOUT} s")
    except EOFError:
        worker.join()
        return Failure("crash", signal.strsignal(abs(worker.exitcode)))
    finally:
        worker.kill()
        worker.join()


def _try(scripts, trial):
    try:
        whole = side_by_side([build(lines, trial.precision) for lines in scripts])
        (check_sanitized if trial.sanitized else partial(check, threads=(3,)))(whole, trial.target, trial.fuse)
    except Mismatch as wrong:
        return Failure("wrong", str(wrong), frozenset(int(name.partition("/")[0]) for name in wrong.problems))
    except Exception as problem:
        frame = [f for f in traceback.extract_tb(problem.__traceback__) if f.name != "require"][-1]
        complaint = re.search(r"(?:error|ERROR):? (.*?)(?: on (?:unknown )?address.*)?$", str(problem), re.MULTILINE)
        detail = re.sub(r"['‘].*?['’]|\d+", "", complaint[1])[:60] if complaint else ""  # noqa: RUF001
        kind = f"{type(problem).__name__} in {Path(frame.filename).name}:{frame.name} {detail}"
        return Failure(kind, f"{kind}: {complaint[0] if complaint else problem}"[:600])
    return None


def failing(scripts, trial):
    """The groups of scripts that fail, each as small as halving makes it."""
    failure = failure_of(scripts, trial)
    if failure is None or len(scripts) == 1:
        return [(scripts, failure)] if failure else []
    half = len(scripts) // 2
    parts = [[scripts[n]] for n in sorted(failure.culprits)] or [scripts[:half], scripts[half:]]
    suspects = [scripts[n] for n in sorted(failure.culprits)] or scripts  # what stale memory holds may matter
    return [found for part in parts for found in failing(part, trial)] or [(suspects, failure)]


def pruned(lines):
    """Without the lines that no output needs."""
    needed = {VARIABLE.search(line)[0] for line in lines if line.startswith("g.output")}
    for line in reversed(lines):
        if VARIABLE.search(line)[0] in needed:
            needed.update(VARIABLE.findall(line))
    return [line for line in lines if VARIABLE.search(line)[0] in needed]


def simpler(lines):
    """Variations on a script, the boldest first."""
    names = run_lines(lines)
    steps = [line.partition(" ")[0] for line in lines if re.match(r"t\d+ = (?!g.given|g.constant)", line)]
    for name in steps:
        yield [*(line for line in lines if not line.startswith("g.output")), f'g.output({name}, "{name}")']
    for name in reversed(steps):
        x = names[name]
        quant = x.quant and f"df.Quant({x.quant.scales[0]:.3g}, {x.quant.zero_points[0]})"
        data = f"{'floats' if is_float(x.dtype) else 'integers'}(1, {x.shape}, {x.dtype!r})"
        others = [line for line in lines if not re.match(rf"g\.(cut|steer)\({name}\b", line)]
        yield [f"{name} = g.given({data}, {quant})" if line.startswith(f"{name} =") else line for line in others]
    for n, line in enumerate(lines):
        if line.startswith("g."):
            yield lines[:n] + lines[n + 1 :]
        for option in re.findall(
            r", (?:settings=df\.\w+\(.*?\)|(?:bias|ceil_mode|special)=\w+|dilation=\(.*?\))", line
        ):
            yield [*lines[:n], line.replace(option, ""), *lines[n + 1 :]]
        if image := re.search(r"g\.given\(\w+\(\d+, \(((\d+), (\d+), (\d+)), \d+\)", line):
            for sizes in (f"1, {-(-int(image[3]) // 3)}, {-(-int(image[4]) // 3)}", f"1, {image[3]}, {image[4]}"):
                yield [*lines[:n], line[: image.start(1)] + sizes + line[image.end(1) :], *lines[n + 1 :]]


def shrunk(lines, failure, fails, seconds):
    """The simplest script found in this time for which `fails` gives the same kind of failure."""
    deadline, tried = time.monotonic() + seconds, {tuple(lines)}
    while True:
        for candidate in map(pruned, simpler(lines)):
            if time.monotonic() > deadline:
                return lines, failure
            if not candidate or len(candidate) > len(lines) or tuple(candidate) in tried:
                continue
            tried.add(tuple(candidate))
            with contextlib.suppress(df.Error):
                build(candidate)
                if (found := fails(candidate)) and found.kind == failure.kind:
                    lines, failure = candidate, found
                    break
        else:
            return lines, failure


def as_script(scripts, failure, trial):
    head = [
        *(f"# {line}" for line in failure.message.splitlines()[:4]),
        f"import sys; sys.path.insert(0, {str(Path(__file__).resolve().parent)!r})",
        "from comparison import *; from example import *; from dynfuse.ir import composites",
        "parts = []" if len(scripts) > 1 else "",
    ]
    start = "g = Example()" if trial.precision is None else f"g = Example({trial.precision!r})"
    body = [line for lines in scripts for line in (start, *lines, *["parts.append(g)"] * (len(scripts) > 1))]
    whole = "side_by_side(parts)" if len(scripts) > 1 else "g"
    return "\n".join(
        [*head, *body, f"check{'_sanitized' * trial.sanitized}({whole}, {trial.target!r}, fuse={trial.fuse})", ""]
    )


@click.command()
@click.option("--seed", default=0, help="The same seed gives the same graphs.")
@click.option("--count", default=200, help="How many graphs.")
@click.option("--targets", default="cpu", help="With commas between them. They take turns, a batch each.")
@click.option("--batch", default=10, help="Graphs in each compilation.")
@click.option("--unfused", default=1.0, help="The share of batches that also run with fuse=False.")
@click.option("--reduced", default=0.1, help="The share of batches that run with a 16-bit precision.")
@click.option("--sanitize", is_flag=True, help="Run this processor's targets under AddressSanitizer and UBSan.")
@click.option("--only", default="", help="Keep the graphs whose script matches this regular expression.")
@click.option("--without", default="$^", help="Drop the graphs whose script matches this regular expression.")
@click.option("--shrink", default=30.0, help="Seconds to spend on shrinking each failure.")
@click.option("--save", type=click.Path(file_okay=False, path_type=Path), help="A folder for the failures' scripts.")
def main(seed, count, targets, batch, unfused, reduced, sanitize, only, without, shrink, save):
    import dynfuse.pipeline  # noqa: F401  (once, instead of in every worker)

    def wanted_scripts():
        for number in range(1000 * count):
            lines = draw_script(random.Random(f"{seed} {number}"))
            if re.search(only, text := "\n".join(lines)) and not re.search(without, text):
                yield lines

    source, names, started = wanted_scripts(), targets.split(","), time.monotonic()
    passed, kinds = Counter(), Counter()
    for turn, done in enumerate(range(0, count, batch)):
        scripts, choice = [next(source) for _ in range(min(batch, count - done))], random.Random(f"{seed} batch {turn}")
        precision = choice.choice(["f16", "f16_relaxed", "bf16"]) if choice.random() < reduced else None
        fused = Trial(names[turn % len(names)], True, precision, sanitize)
        with tempfile.TemporaryDirectory() as os.environ["DYNFUSE_CACHE_DIR"]:
            for trial in [replace(fused, fuse=False), fused] if choice.random() < unfused else [fused]:
                for group, failure in failing(scripts, trial) if scripts else []:
                    scripts = [lines for lines in scripts if lines not in group]
                    kinds[failure.kind] += 1
                    if kinds[failure.kind] > 1 and failure.kind not in ("wrong", "crash"):
                        continue
                    if len(group) == 1:
                        lines, failure = shrunk(group[0], failure, lambda s, t=trial: failure_of([s], t), shrink)
                        group = [lines]
                    click.echo(script := as_script(group, failure, trial))
                    if save:
                        save.mkdir(parents=True, exist_ok=True)
                        (save / f"seed{seed}_{kinds.total():03}.py").write_text(script)
        passed[fused.target] += len(scripts)
        click.echo(f"# passed {dict(passed)}, failed {kinds.total()}, {time.monotonic() - started:.0f} s", err=True)
    for kind, times in kinds.most_common():
        click.echo(f"# {times} x {kind}")
    raise SystemExit(bool(kinds))


if __name__ == "__main__":
    main()
