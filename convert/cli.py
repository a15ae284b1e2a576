"""`jaxmm-convert`: write a model as a self-contained Orbax checkpoint."""

import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from jaxmm.console import run_command

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


@app.command(no_args_is_help=True)
def convert(
    source: Annotated[str, typer.Argument(help="A Hub id, a Hugging Face folder or a converted folder.")],
    dest: Annotated[Path, typer.Argument(help="The folder to write. It appears whole or not at all.")],
    dtype: Annotated[Dtype, typer.Option(help="The stored type. auto keeps each tensor's own.")] = Dtype.AUTO,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub id.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace DEST if it is a converted checkpoint.")
    ] = False,
) -> None:
    """Write a model as a self-contained Orbax checkpoint, with its tokenizer and processor settings."""
    from convert.conversion import convert_model  # Late, so that --help does not wait for JAX and Orbax.

    columns = ("Converting", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=Console(stderr=True))
    task = progress.add_task("", total=None)

    def show(written_bytes: int, total_bytes: int) -> None:
        progress.update(task, completed=written_bytes, total=total_bytes)
        progress.start()  # Not sooner: a download has bars of its own.

    try:
        tensors = convert_model(
            source,
            dest,
            dtype=None if dtype is Dtype.AUTO else dtype.value,
            revision=revision,
            overwrite=overwrite,
            on_progress=show,
        )
    finally:
        if progress.live.is_started:
            progress.stop()
    dtypes = " and ".join(sorted({stored.name for stored in tensors.dtypes.values()}))
    size = decimal(int(progress.tasks[0].completed))
    typer.echo(f"Wrote {dest}: {len(tensors.shapes)} tensors, {size}, {dtypes}.")


def _hide_abandoned_writes(failure: "sys.UnraisableHookArgs") -> None:
    """After a failed write Orbax closes its event loop, and each write still in flight prints a traceback."""
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would claim a GPU that others may be using.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` cleans up as Ctrl-C does.
    sys.unraisablehook = _hide_abandoned_writes
    run_command(app)


if __name__ == "__main__":
    main()
