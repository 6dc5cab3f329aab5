"""What commands print: reports on standard output, and progress on a terminal."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from dynfuse.text import printable


@contextmanager
def progress(step: str, seconds: float | None = None) -> Iterator[Callable[[str], object]]:
    """A spinner and a clock while work goes on, and a bar if it will take `seconds`. What it yields names a step."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, Task, TextColumn, TimeElapsedColumn
    from rich.progress_bar import ProgressBar

    class TimeBar(BarColumn):
        def render(self, task: Task) -> ProgressBar:
            return ProgressBar(seconds, task.elapsed or 0, self.bar_width)

    bar = [TimeBar()] if seconds else []
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), *bar, TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
        task = shown.add_task(printable(step), total=None)
        yield lambda step: shown.update(task, description=printable(step))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """A heading that starts with ">" lines its column up on the right. A tuple is a cell of several lines."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        is_number = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n".join(map(printable, x if isinstance(x, tuple) else [x]))) for x in row))
    if title:
        click.secho(f"\n{printable(title)}", bold=True)
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def print_json(report: object) -> None:
    click.echo(json.dumps(_finite(report), indent=2, default=str))


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
