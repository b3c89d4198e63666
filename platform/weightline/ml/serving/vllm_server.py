"""Runs `vllm serve` behind the guard."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from weightline.base.errors import StageFailed
from weightline.base.http_calls import get_directly
from weightline.ml.models.files import TEMPLATE_FILE
from weightline.ml.serving.guard import HOST, Guard

_STOP_SECONDS = 20
# By a sign in the chat template. The first that is found counts.
_TOOL_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|start_header_id|>ipython": "llama3_json",
}


def arguments(folder: Path, name: str, port: int, trust_remote_code: bool) -> list[str]:
    file = folder / TEMPLATE_FILE
    template = file.read_text() if file.exists() else ""
    words = ["serve", str(folder), "--host", HOST, "--port", str(port)]
    words += [f"--served-model-name={name}", "--middleware", f"{Guard.__module__}.Guard"]
    # vLLM would apply the model's penalty at temperature 0 too, which an evaluation does not.
    words += ["--override-generation-config", json.dumps({"repetition_penalty": 1.0})]
    if parser := next((each for sign, each in _TOOL_PARSERS.items() if sign in template), None):
        words += ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    if "enable_thinking" in template and "<think>" in template:
        words += ["--reasoning-parser", "qwen3"]
    return words + ["--trust-remote-code"] * trust_remote_code


def serve(
    folder: Path, name: str, port: int, on_ready: Callable[[], None], *, trust_remote_code: bool
) -> None:
    command = [sys.executable, "-Pm", "vllm.entrypoints.cli.main"]
    server = subprocess.Popen(
        [*command, *arguments(folder, name, port, trust_remote_code)],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST},
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        while server.poll() is None and not _is_healthy(port):
            time.sleep(0.2)
        if server.poll() is None:
            on_ready()
        raise StageFailed(
            f"vLLM ended with code {server.wait()}, and says why above. "
            "--server transformers does without it."
        )
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # Its workers may outlive it.
            os.killpg(server.pid, signal.SIGKILL)


def _is_healthy(port: int) -> bool:
    return get_directly(f"{HOST}:{port}", "/health", timeout=2).status == 200
