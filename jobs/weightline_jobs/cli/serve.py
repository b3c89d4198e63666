"""`weightline serve`."""

import contextlib
import enum
import errno
import importlib.util
import signal
import socket
import sys
from typing import Annotated

import typer

from weightline.base.errors import InputError
from weightline.base.progress import working
from weightline.engine.project import Project
from weightline.ml.evaluate.precision import precision_of
from weightline.ml.models.heads import require_text_model
from weightline.runtime.clusters.local import visible_gpus
from weightline_jobs.cli import options
from weightline_jobs.cli.lookup import Found, export_folder, find, trusts_its_code
from weightline_jobs.cli.output import print_json, say
from weightline_jobs.status_line import status_line


class ServerName(enum.StrEnum):
    TRANSFORMERS = "transformers"
    VLLM = "vllm"


def serve(
    recipe: options.ModelName = None,
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            metavar="N",
            help="The port to listen on. With 0, it takes a free one.",
        ),
    ] = 8000,
    server: Annotated[
        ServerName | None,
        typer.Option(
            metavar="|".join(ServerName),
            help="What generates the text. Default: vllm if it is installed and there is a GPU, "
            "and otherwise transformers.",
        ),
    ] = None,
    settings: options.TrialSettings = None,
    data_fraction: options.TrialFraction = 1.0,
    partition: options.BuiltPartition = None,
    key: options.Key = None,
    alias: options.Alias = None,
    as_json: options.AsJson = False,
    folder: options.ProjectFolder = None,
) -> None:
    """Serve a model with OpenAI's API, on this machine.

    It answers chat and completion requests at 127.0.0.1 until you press Ctrl-C. There is no login.

    An answer is cut off when the model's context is full. On transformers' server, it also ends
    after 1,024 tokens unless the request has max_tokens, and frequency_penalty acts as a repetition
    penalty of 1 plus its value. Without a temperature, the model's generation_config.json decides
    whether it samples. A field that the server can't honour, such as n above 1, logprobs or
    response_format, is refused.
    """
    from weightline.ml.serving.guard import HOST

    project, server = options.open_project(folder), _chosen(server)
    overrides = options.overrides_of(settings, data_fraction, partition=partition)
    with _listening(HOST, port) as listener:  # First, because a model takes long to load.
        port = listener.getsockname()[1]
        found = find(project, recipe, overrides, key, alias)
        name, trusted = found.ref.recipe, trusts_its_code(project, found)
        url = f"http://{HOST}:{port}/v1"

        def announce() -> None:
            status_line.rest()
            say(f"Serving {name} ({found.manifest.key[:12]}) at {url}. Ctrl-C stops it.")
            if as_json:
                print_json({"url": url, "model": name, "key": found.manifest.key, "server": server})
                sys.stdout.flush()

        for ending in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(ending, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt), export_folder(project, found) as files:
            require_text_model(files, name, "serve")
            say(f"Loading {name} into {server}.")
            if server is ServerName.VLLM:
                from weightline.ml.serving import vllm_server

                listener.close()
                status_line.rest()  # vLLM prints its own progress, from another process.
                vllm_server.serve(files, name, port, announce, trust_remote_code=trusted)
            else:
                with working("loading the libraries"):
                    from weightline.ml.serving import transformers_server

                dtype = _dtype_on_cpu(project, found)
                transformers_server.serve(
                    files, name, listener, announce, cpu_dtype=dtype, trust_remote_code=trusted
                )
    say("Stopped.")


def _chosen(server: ServerName | None) -> ServerName:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if server is ServerName.VLLM and not has_vllm:
        raise InputError("--server is vllm, which is not installed. Run `pip install vllm`.")
    return server or (ServerName.VLLM if has_vllm and visible_gpus({}) else ServerName.TRANSFORMERS)


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        fault = "is in use" if error.errno == errno.EADDRINUSE else "is not open to this user"
        raise InputError(f"--port: port {port} {fault}. Choose another, or 0 for any.") from None


def _dtype_on_cpu(project: Project, found: Found) -> str:
    """The one that it was scored in."""
    if found.model:
        key = found.model.keys.get("evaluation")
        scored = project.store.manifest("evaluation", key) if key else None
        return (scored and precision_of(scored)) or "float32"
    with contextlib.suppress(InputError):  # The recipe may be broken or gone.
        return project.recipe(found.ref.recipe, found.overrides).model.dtype or "float32"
    return "float32"


class ServeJson:
    """It is printed once the model answers, and the command then goes on serving."""

    url: str
    """The base URL to give to an OpenAI client."""
    model: str
    """The model's name in requests, which is the recipe's."""
    key: str
    """The key of the export that is served."""
    server: ServerName
    """What generates the text."""


JSON = {"serve": ServeJson}
