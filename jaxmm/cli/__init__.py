"""The `jaxmm` command."""

from jaxmm.cli.commands import app, main

__all__ = ["app", "main"]
