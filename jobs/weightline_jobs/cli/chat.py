"""`weightline chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from weightline.base.progress import working
from weightline.ml.models.heads import require_text_model
from weightline_jobs.cli import options
from weightline_jobs.cli.lookup import export_folder, find, trusts_its_code
from weightline_jobs.cli.output import print_json, printable, say
from weightline_jobs.status_line import status_line


def chat(
    recipe: options.ModelName = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--prompt",
            "-p",
            metavar="TEXT",
            help="Answer this one prompt and exit, instead of reading prompts from standard input.",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most tokens that a reply may have.")
    ] = 200,
    temperature: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="T",
            help="How random the replies are. With 0, it always takes the likeliest token.",
        ),
    ] = 0.7,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Seed the sampling, to get the same replies again."),
    ] = None,
    settings: options.TrialSettings = None,
    data_fraction: options.TrialFraction = 1.0,
    partition: options.BuiltPartition = None,
    key: options.Key = None,
    alias: options.Alias = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Talk to a model in the terminal.

    Each line that you type is a prompt, and Ctrl-D leaves. A model without a chat template
    continues your text instead of answering it.
    """
    project = options.open_project(folder)
    overrides = options.overrides_of(settings, data_fraction, partition=partition)
    found = find(project, recipe, overrides, key, alias)

    with export_folder(project, found) as files:
        require_text_model(files, found.ref.recipe, "chat")

        with working("loading the libraries"):
            from weightline.ml.evaluate.chat import Chat

        model = Chat(
            files,
            trust_remote_code=trusts_its_code(project, found),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
        )
        turns = [prompt] if prompt is not None else _typed_lines()
        if as_json:
            return print_json(
                {"turns": [{"prompt": t, "reply": "".join(model.reply(t))} for t in turns]}
            )
        for turn in turns:
            for piece in model.reply(turn):
                print(printable(piece), end="", flush=True)
            print()


def _typed_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        say("Type a line. Ctrl-D leaves.")
    while True:
        with status_line.resting():
            if interactive:
                print("> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


class Turn:
    prompt: str
    """What you wrote."""
    reply: str
    """What the model wrote."""


class ChatJson:
    turns: list[Turn]
    """One for `--prompt`, or else one for each line of standard input."""


JSON = {"chat": ChatJson}
