"""Makes a small project with its store, as this release writes them, for later ones to open.

    python tests/frozen/make_project.py

It goes to projects/VERSION. Once that version is released, the folder never changes. A second
project, in its folder `neighbour`, shares the store and has a sharded checkpoint.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support.faults import Faults  # noqa: E402
from support.lab import Lab, until  # noqa: E402
from support.stages import prose  # noqa: E402
from weightline import __version__  # noqa: E402
from weightline.store.checkpoints import Checkpoints  # noqa: E402

BASE = {
    "data": {"files": "data/*.txt", "validation": 0.1},
    "tokenizer": {"vocab_size": 280},
    "model": {
        "architecture": "llama",
        "config": {
            "hidden_size": 4,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 8,
            "max_position_embeddings": 8,  # It halves each model's probe, the largest file.
        },
    },
    "train": {"max_length": 8, "global_batch_size": 4, "max_steps": 4, "learning_rate": 0.01},
    "checkpoints": {"keep_after_finish": 0},
    "evaluate": {
        "prompts": ["The miller"],
        "max_new_tokens": 4,
        "tasks": {"endings": {"type": "language_modeling", "files": "endings.jsonl"}},
    },
}
TUNED = {
    "data": {"files": "questions.csv", "validation": 0.25},
    "model": {"from": "recipe:base"},
    "train": {
        "objective": "sft",
        "lora": {"r": 2},
        "max_length": 64,
        "global_batch_size": 4,
        "max_steps": 2,
    },
    "checkpoints": {"keep_after_finish": 0},
}

# Records name the host that wrote them, and checkpoints name their scratch folder.
_FOLDER = Path("/tmp/frozen-lab")
_ON_A_NAMELESS_HOST = """
import runpy, socket
socket.gethostname = lambda: "localhost"
runpy.run_path({faults!r})
"""


def build(lab, faults):
    lab.write("data/a.txt", prose(lines=120))
    lab.write("endings.jsonl", json.dumps({"context": "A sailor mends", "continuation": "nets"}))
    rows = (f"What is {n} and {n}?,It is {2 * n}.\n" for n in range(12))
    lab.write("questions.csv", "prompt,completion\n" + "".join(rows))
    lab.recipe("base", BASE, release={"require": {"bits_per_byte": "<= 20"}})
    lab.cli("run", "base")
    lab.recipe("tuned", TUNED)
    lab.cli("run", "tuned", "--until", "hf_export")

    lab.write("months/2020-01-01.txt", prose(lines=120))  # The same text, so all is shared.
    months = {"every": "month", "start": "2020-01-01"}
    lab.recipe("monthly", BASE, data={"files": "months/{partition}.txt"}, partitions=months)
    lab.cli("run", "monthly", "--partition", "2020-01-01", "--until", "evaluation")

    lab.recipe("unfinished", BASE, train={"max_steps": 8}, checkpoints={"every_steps": 4})
    lab.recipe("branch", TUNED, model={"from": "recipe:unfinished@4"})  # It leaves a pin.
    interrupt(lab, "unfinished", faults)


def build_neighbour(lab, faults):
    """Its `base` has the first project's name and data, and other weights."""
    lab.settings(project="neighbour", store="../.weightline/store")
    lab.write("data/a.txt", prose(lines=120))
    base = {section: values for section, values in BASE.items() if section != "evaluate"}
    lab.recipe("base", base, train={"learning_rate": 0.02})
    lab.cli("run", "base", "--until", "weights")

    lab.recipe(
        "sharded",
        base,
        train={"max_steps": 8, "learning_rate": 0.03},
        checkpoints={"every_steps": 4},
        compute={"strategy": "fsdp", "processes_per_node": 2, "gpus_per_node": 0},
    )
    interrupt(lab, "sharded", faults)


def interrupt(lab, recipe, faults):
    held = faults.add("hold", step=4)
    running = lab.start("run", recipe)
    faults.reached(held)
    attempt = lab.attempt(recipe)
    until(Checkpoints(attempt.store, attempt.key, generation=1).complete)
    cancelling = lab.start("cancel", recipe)
    until(attempt.stop)
    # Held for good, it can't run on to its end before it hears of the cancellation.
    for rank in lab.workers("weightline.engine.rank_main"):
        with contextlib.suppress(psutil.NoSuchProcess):  # One rank's end ends the others.
            rank.kill()
    for process in (cancelling, running):
        process.communicate()


def keep(lab, target):
    """Only files, as git would. Caches and other tools' databases are not ours to freeze."""
    files = {
        file.relative_to(lab.root): file.read_bytes()
        for file in lab.root.rglob("*")
        if file.is_file() and not re.search(r"/\.weightline/(?!store/|id$)", file.as_posix())
    }
    libraries = Path(psutil.__file__).parents[1]
    folders = (libraries, sys.prefix, sys.base_prefix, HERE.parents[1], f"{Path.home()}/")
    places = "|".join(re.escape(str(each)) for each in folders)
    # As a word, since a short name is also found within others, and among the weights.
    host = rf'[\s"@/](?!localhost\b){re.escape(socket.gethostname())}[\s":,.]'
    private = re.compile(os.fsencode(f"{places}|{host}"))
    for path, content in files.items():
        if path.suffix == ".log":  # torchrun logs a traceback for a rank that is killed.
            files[path] = content = re.sub(os.fsencode(places), b"...", content)
        if found := private.search(content):
            around = content[max(0, found.start() - 200) : found.end() + 200]
            sys.exit(f"{path} names a path of this machine, or its name:\n{around!r}")
    shutil.rmtree(target, ignore_errors=True)
    for path, content in files.items():
        Lab(target).write(path, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replace", action="store_true", help="for a version not yet released")
    target = HERE / "projects" / __version__
    if not parser.parse_args().replace and target.exists():
        parser.error(f"{target} exists. If {__version__} is not released yet, give --replace.")
    _FOLDER.mkdir()
    lab, neighbour = Lab(_FOLDER), Lab(_FOLDER / "neighbour")
    try:
        with tempfile.TemporaryDirectory() as folder:
            faults = Faults(Path(folder, "faults"))
            mischief = str(HERE.parent / "support" / "mischief" / "sitecustomize.py")
            Path(folder, "sitecustomize.py").write_text(_ON_A_NAMELESS_HOST.format(faults=mischief))
            paths = os.pathsep.join([folder, faults.env["PYTHONPATH"]])
            lab.env = neighbour.env = faults.env | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
            for name in ("DAGSTER_HOME", "MLFLOW_TRACKING_URI"):
                os.environ.pop(name, None)
            build(lab, faults)
            build_neighbour(neighbour, faults)
        keep(lab, target)
    finally:
        neighbour.close()
        lab.close()
        shutil.rmtree(_FOLDER)
    print(f"Wrote {target}. Test it with `pytest tests/frozen`, and commit it.")


if __name__ == "__main__":
    main()
