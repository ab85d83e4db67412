"""The commands and their options, and errors as single lines."""

import io
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import nn
import tinygrad_ko as tk
from nn.cli import images
from nn.cli.compare_inits import compare_inits
from nn.cli.network import OPTIMIZERS, Settings, parse_sizes
from nn.cli.outputs import MODEL_FILE, output_folder
from nn.cli.predict_table import predict_table
from nn.cli.table_options import PredictOptions, TrainOptions, with_options
from nn.cli.train_table import train_table
from nn.data.download import SOURCES, fetch
from nn.data.mnist import SAMPLE_FOLDER
from nn.training.layout import ACTIVATIONS

app = typer.Typer(
    help="Train small networks on images or tables, and use them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_DATA = (
    "mnist or fashion-mnist (downloaded once), a folder of IDX files, or a table. "
    "By default, the bundled sample of MNIST."
)


def _option(metavar: str, text: str, on_images: object, **limits: Any) -> Any:
    shown = f"{on_images} on images" if on_images is not None else False
    return typer.Option(
        help=text, metavar=metavar, show_default=shown, rich_help_panel="Network", **limits
    )


@app.command()
@with_options(TrainOptions)
def train(
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help=_DATA)] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, the first unused runs/N.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Decides every draw.")
    ] = 0,
    hidden: Annotated[
        str | None, _option("SIZES", "Layer sizes, such as 100,50; 0 for none.", 50)
    ] = None,
    activation: Annotated[str | None, _option("NAME", ", ".join(ACTIVATIONS), "sigmoid")] = None,
    init: Annotated[
        str | None,
        _option("NAME", "he, xavier, lecun, orthogonal, ... or a standard deviation.", 0.01),
    ] = None,
    dropout: Annotated[
        float | None, _option("X", "After each activation.", None, min=0, max=1)
    ] = None,
    optimizer: Annotated[str | None, _option("NAME", ", ".join(OPTIMIZERS), "sgd")] = None,
    lr: Annotated[float | None, _option("X", "The learning rate.", 0.1, min=0)] = None,
    momentum: Annotated[float | None, _option("X", "For sgd and rmsprop.", None, min=0)] = None,
    weight_decay: Annotated[float | None, _option("X", "Shrinks the weights.", None, min=0)] = None,
    batch_size: Annotated[int | None, _option("N", "Rows in a step.", 100, min=1)] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the data.", None, min=1)] = None,
    steps: Annotated[int | None, _option("N", "Batches in all.", 10000, min=1)] = None,
    *,
    table: TrainOptions,
) -> None:
    """Train a network. Writes model.safetensors, metrics.json, curves.png and two diagrams."""
    settings = Settings(
        hidden=None if hidden is None else parse_sizes(hidden),
        activation=activation and activation.lower(),
        init=init,
        optimizer=optimizer and optimizer.lower(),
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        dropout=dropout,
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
    )
    if data in SOURCES:  # rank 0 first, so that the others find the files in the cache
        nn.world().gather(None if nn.world().rank else fetch(data))
    source = fetch(data) if data in SOURCES else Path(SAMPLE_FOLDER if data is None else data)
    if not source.exists():
        raise FileNotFoundError(f"--data: {data} is no file or folder, nor {' or '.join(SOURCES)}.")
    if source.is_file() and "-ubyte" in source.name:
        raise ValueError(f"--data takes the folder of four IDX files, not one of them: {data}")
    if source.is_dir() and table != TrainOptions():
        raise ValueError("--target and the other table options need a table: --data FILE.")
    tk.manual_seed(seed)
    with output_folder(out) as folder:
        if source.is_dir():
            images.train(source, folder, seed, settings)
        else:
            train_table(source, folder, seed, settings, table)


@app.command()
@with_options(PredictOptions)
def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where train wrote the model.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="IDX images, or a table.")],
    *,
    table: PredictOptions,
) -> None:
    """Print the model's prediction for each image or row, as CSV."""
    path = folder if folder.is_file() else folder / MODEL_FILE
    checkpoint = nn.read_checkpoint(path)
    if nn.world().rank:
        return
    if "table" in checkpoint.metadata:
        predict_table(path, file, table)
    elif "images" not in checkpoint.metadata:
        raise ValueError(f"{path} was not written by tinygrad-ko train. Open it with nn.load.")
    elif replace(table, probabilities=False) != PredictOptions():
        raise ValueError(f"{path} reads images, so of the options only --probabilities applies.")
    else:
        images.predict(checkpoint, file, table.probabilities)


app.command("compare-inits")(compare_inits)


def _fail(message: str, status: int) -> NoReturn:
    try:
        ranks = nn.world()
    except (ImportError, RuntimeError):  # the very error that is being reported
        ranks = nn.World()
    if ranks.rank:
        time.sleep(1)  # if rank 0 has the same to say, it ends the job meanwhile
    print("error:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    ranks.abort(status)
    sys.exit(status)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run `tinygrad-ko`, by default with the program's arguments."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a table's names may not fit its encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments, prog_name="tinygrad-ko", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (ValueError, ImportError, FloatingPointError, MemoryError) as error:
        _fail(str(error) or "Out of memory.", 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # which Typer's usage errors have
            raise
        _fail(f"{error.format_message()} See --help.", 2)
    sys.exit(status or 0)
