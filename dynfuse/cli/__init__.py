"""The `dynfuse` command. Each subcommand is a module here, listed in `COMMANDS`."""

import importlib
import os
from typing import Any

import click

from dynfuse.ir.errors import Error

COMMANDS = ["run", "source", "explain", "profile", "bench", "check", "tune", "devices", "export", "cache"]


class _Commands(click.Group):
    """Imports only the subcommand that is used, and turns every failure into one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as problem:
            if os.environ.get("DYNFUSE_TRACEBACK"):
                raise
            if isinstance(problem, Error | OSError):
                raise click.ClickException(str(problem)) from None
            if isinstance(problem, MemoryError):
                raise click.ClickException(f"there is not enough memory: {problem}") from None
            raise click.ClickException(
                f"dynfuse has a bug: {problem!r}; set DYNFUSE_TRACEBACK=1 to see where"
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dynfuse")
def main() -> None:
    """Compile ONNX and TFLite models into fused kernels, and run them."""
