"""`dynfuse tune`."""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from dynfuse import tuning
from dynfuse.cli import inputs, options
from dynfuse.cli.display import print_json, progress
from dynfuse.text import counted, printable

_LONGEST_ALARM = 1e8


class _OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def _for_at_most(seconds: float) -> Iterator[None]:
    """A trial can take many seconds, so it is cut short."""

    def ring(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM), 0.5)  # again, if a finaliser swallows it
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@click.command()
@options.model
@inputs.one_inference
@options.seconds(60, "The most that the search may take.")
@click.option(
    "--output", "-o", type=options.PATH, help=f"Also add the result to this file, as in MODEL{tuning.SUFFIX}."
)
@options.target
@options.threads
@options.precision
@options.as_json
def tune(
    model: Path,
    files: Sequence[Path],
    shapes: options.NamedShapes,
    tensors: Sequence[str],
    seconds: float,
    output: Path | None,
    target: str,
    threads: int | None,
    precision: str | None,
    as_json: bool,
    **photo_options: Any,
) -> None:
    """Search MODEL's tiles and fusion cuts on this device. Later compiles use the result. Ctrl-C keeps what it has."""
    from dynfuse.tune import Search  # networkx is slow to import, and --help loads every command

    start, search, ended = time.monotonic(), None, "nothing is left to try"
    graph, arrays = inputs.loaded_with_inputs(model, shapes, tensors, files, photo_options)
    paths = [tuning.own_file(tuning.model_sha256(graph)), *([output] if output else [])]
    for path in paths:
        tuning.require_writable(path)
    try:
        left = max(1e-3, start + seconds - time.monotonic())
        with progress(f"Compiling {model.name}", left) as next_step, _for_at_most(left):
            search = Search(graph, arrays, target, threads, precision)
            saved = search.best
            next_step("Tuning")
            while search.step():
                next_step(f"Tuning: {search.best.speedup:.2f}x after {counted(search.tried, 'change')}")
                if search.best is not saved:  # in case the process is killed
                    saved = search.best
                    tuning.write(paths[0], search.subject, saved.steering)
    except _OutOfTime:
        ended = "the time is up"
    except KeyboardInterrupt:
        ended = "interrupted"

    report: dict[str, Any] = {"ended": ended, "tried": 0, "kept": 0, "wrong": [], "speedup": 1.0, "written": []}
    if search:
        for path in paths:
            tuning.write(path, search.subject, search.best.steering)
        report |= {"tried": search.tried, "kept": search.best.kept, "speedup": search.best.speedup}
        report |= {"wrong": list(map(repr, search.wrong)), "written": paths}
    if as_json:
        print_json(report | {"seconds": time.monotonic() - start})
        return
    click.echo(f"{ended}: tried {counted(report['tried'], 'change')}; {report['kept']} kept, {report['speedup']:.2f}x")
    if not report["tried"] and ended == "the time is up":
        click.echo("no trial finished; each takes as long as compiling the model, so give it more --seconds")
    for change in report["wrong"]:
        click.echo(f"dynfuse has a bug: this gave wrong results, and was left out: {printable(change)}")
    for path in report["written"]:
        click.echo(f"wrote {printable(path)}")
