"""The commands and their options."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gradloom.backends import backends
from gradloom.cli import language
from gradloom.cli.settings import GPT_DEFAULTS, Settings, option_name
from gradloom.cli.terminal import note, show
from gradloom.graph.device import CPU

app = typer.Typer(
    help="Train a language model on text, and sample from it.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

DeviceName = Annotated[str, typer.Option(help="One of those that `gradloom devices` lists.")]


def _setting(name: str, help: str, **limits: Any) -> Any:
    """An option that is None unless given, so that a resumed run can supply it."""
    for_gpt = f", or {GPT_DEFAULTS[name]} for gpt" if name in GPT_DEFAULTS else ""
    help = f"{help} Default: {getattr(Settings, name)}{for_gpt}."
    return typer.Option(None, option_name(name), help=help, show_default=False, **limits)


@app.command()
def train(
    invocation: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Text to learn from.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run directory.")],
    model: Literal["lstm", "gru", "rnn", "gpt"] | None = _setting("model", "The architecture."),
    tokens: Literal["char", "word"] | None = _setting("tokens", "What counts as a token."),
    encoding: str | None = _setting("encoding", "The files' encoding."),
    steps: int | None = _setting("steps", "Optimizer steps in all.", min=1),
    seed: int | None = _setting("seed", "Fixes the weights, the batches and dropout."),
    width: int | None = _setting("width", "Size of the hidden vectors.", min=1),
    layers: int | None = _setting("layers", "Recurrent layers or transformer blocks.", min=1),
    heads: int | None = _setting("heads", "Attention heads of a gpt.", min=1),
    context: int | None = _setting("context", "Tokens in a training sequence.", min=1),
    dropout: float | None = _setting("dropout", "Dropout probability.", min=0, max=1),
    batch_size: int | None = _setting("batch_size", "Sequences in a batch.", min=1),
    accumulate: int | None = _setting("accumulate", "Batches in a step.", min=1),
    lr: float | None = _setting("lr", "AdamW's peak learning rate.", min=0),
    warmup_steps: int | None = _setting("warmup_steps", "Steps up to the peak rate.", min=0),
    decay_steps: int | None = _setting(
        "decay_steps", "The step at which a cosine ends at a tenth of the rate; 0 for none.", min=0
    ),
    weight_decay: float | None = _setting("weight_decay", "Decay of the matrices.", min=0),
    clip_norm: float | None = _setting("clip_norm", "Largest gradient norm; 0 for any.", min=0),
    val_fraction: float | None = _setting("val_fraction", "Share of the text held out."),
    validate_every: int | None = _setting("validate_every", "Steps between validations.", min=1),
    patience: int | None = _setting(
        "patience", "Stop after this many validations with no gain; 0 for never.", min=0
    ),
    checkpoint_every: int | None = _setting("checkpoint_every", "Steps between saves.", min=1),
    device: DeviceName = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in DIR.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in DIR.")] = False,
) -> None:
    """Train a language model on text files, and print a sample."""
    options = {field.name: invocation.params[field.name] for field in fields(Settings)}
    given = {name: value for name, value in options.items() if value is not None}
    try:
        language.train(files, out, given, device, resume, overwrite)
    except KeyboardInterrupt as stop:
        note(f"{stop}; go on with --resume" if stop.args else "interrupted")
        raise


@app.command()
def generate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run of `gradloom train`.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    length: Annotated[int, typer.Option(min=0, help="Tokens to add.")] = language.SAMPLE_LENGTH,
    temperature: Annotated[
        float, typer.Option(min=0, help="Higher is more varied; 0 takes the likeliest token.")
    ] = language.SAMPLE_TEMPERATURE,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Draw among this many likeliest tokens only.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    device: DeviceName = "cpu",
) -> None:
    """Continue a prompt with a trained model."""
    sampling = {"temperature": temperature, "top_k": top_k, "seed": seed}
    language.generate(directory, prompt, length, device, sampling)


@app.command()
def devices() -> None:
    """List the devices that can train."""
    show(str(CPU))
    for fact, value in backends[CPU].describe().items():
        show(f"  {fact}: {value}")
