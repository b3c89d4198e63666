"""`weightline serve`, as a process."""

import json
import signal
import socket
import threading

import openai
import psutil
import pytest

from support.lab import until
from support.serving import STAND_INS, diary
from weightline.base.processes import is_alive
from weightline.engine.lineage import current_artifact


def announced(process):
    lines, deadline = [], threading.Timer(300, process.terminate)
    deadline.start()
    while (line := process.stdout.readline()) not in ("}\n", ""):
        lines.append(line)
    deadline.cancel()
    assert line, process.stderr.read()
    return json.loads("".join([*lines, line]))


def ends_quietly(process, ending):
    process.send_signal(ending)
    _, said = process.communicate(timeout=60)
    assert process.returncode == 0 and said.endswith("Stopped.\n") and "Traceback" not in said, said


@pytest.mark.slow
@pytest.mark.cold
def test_it_serves_what_was_scored_on_loopback_until_ctrl_c(lab):
    evaluation = current_artifact(lab.project.store, "tiny", "evaluation")
    (sample,), key = evaluation.details["samples"], evaluation.inputs["hf_export"].key
    process = lab.start("serve", "--key", key[:8], "--port", 0, "--json")
    served = announced(process)
    client = openai.OpenAI(base_url=served["url"], api_key="none", max_retries=0)

    asked = {"model": "tiny", "prompt": sample["prompt"], "temperature": 0}
    assert client.completions.create(max_tokens=8, **asked).choices[0].text == sample["completion"]
    with pytest.raises(openai.BadRequestError, match="no chat model"):
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "Hi"}])
    assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {
        "127.0.0.1"
    }
    next(stream := client.completions.create(stream=True, **asked))
    ends_quietly(process, signal.SIGINT)
    stream.close()


@pytest.mark.slow
def test_a_taken_port_is_named_before_anything_is_loaded(empty_lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = empty_lab.cli("serve", "tiny", "--port", port, code=2).stderr
    assert f"port {port} is in use" in said


@pytest.mark.slow
@pytest.mark.cold
def test_vllm_gets_the_export_on_loopback_and_ends_with_the_command(lab, tmp_path):
    (path := tmp_path / "path").mkdir()
    (path / "vllm").symlink_to(STAND_INS / "vllm")
    lab.env = {"PYTHONPATH": str(path), "STAND_IN": str(tmp_path)}
    process = lab.start("serve", "tiny@20", "--server", "vllm", "--port", 0, "--json")
    served, (started,) = announced(process), diary(tmp_path)

    assert served["url"] == "http://127.0.0.1:{1}/v1".format(*started["address"])
    assert started["address"][0] == "127.0.0.1" and "model.safetensors" in started["files"]
    words = psutil.Process(started["pid"]).cmdline()
    assert {"--served-model-name=tiny", "weightline.ml.serving.guard.Guard"} <= set(words)
    own = [psutil.Process(started[name]) for name in ("pid", "worker")]
    ends_quietly(process, signal.SIGTERM)
    until(lambda: not any(map(is_alive, own)), 10)
