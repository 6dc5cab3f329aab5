"""`dynfuse cache`."""

import click

from dynfuse.backends import cache as store
from dynfuse.cli import options
from dynfuse.cli.display import print_json
from dynfuse.text import printable


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option("--clear", is_flag=True, help="The same as the action `clear`.")
@options.as_json
def cache(action: str, clear: bool, as_json: bool) -> None:
    """Show where compiled models are kept and how much room they take, or clear them."""
    removed = store.clear() if clear or action == "clear" else None
    sizes = [status.st_size for status in store.entries().values()]
    if as_json:
        usage = {"entries": len(sizes), "bytes": sum(sizes), "limit_bytes": store.MAX_BYTES}
        print_json({"folder": store.folder(), **usage, "removed": removed or 0})
        return
    if removed is not None:
        click.echo(f"removed {removed} entries")
    usage_text = f"{len(sizes)} entries, {sum(sizes) / 2**20:.1f} of at most {store.MAX_BYTES >> 20} MiB"
    click.echo(f"{printable(store.folder())}: {usage_text}")
