"""What commands print: reports on standard output, and progress on a terminal."""

import json
import math
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


@contextmanager
def progress(step: str) -> Iterator[Callable[[str], object]]:
    """A spinner and a clock while work goes on. Call what it yields to name the next step."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
        task = shown.add_task(printable(step), total=None)
        yield lambda step: shown.update(task, description=printable(step))


def printable(text: object) -> str:
    """Names and labels come from files, and must not steer the terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(text))


def print_json(report: object) -> None:
    click.echo(json.dumps(_finite(report), indent=2, default=str))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
