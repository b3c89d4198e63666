"""What leaves the store. Every secret here is made up."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from support.models import llama, nudge_instead_of_training, save_to_folder, workshop_with_text
from support.stages import prose
from weightline.base.errors import InputError
from weightline.engine.lineage import current_artifact
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.job.stage import StageRef
from weightline.ml.export.card import Title, is_unedited, model_card, says_no_more, without_paths
from weightline.ml.export.published import rewritten_files
from weightline.stages.releasing.mlflow_model import write_model
from weightline_jobs.cli.commands import app


def with_files(workshop, export, texts):
    """The export as an earlier release, or a user's converter, would have stored it."""
    for name, text in texts.items():
        workshop.write(f"replaced/{name}", text)
    new = workshop.store.upload_folder(workshop.root / "replaced", "artifacts/replaced")
    files = [file for file in export.manifest.files if file.path not in texts]
    return workshop.artifact(export.manifest.model_copy(update={"files": [*files, *new]}))


def test_mlflows_model_has_no_path_no_link_and_its_own_recipes_name(tmp_path, monkeypatch):
    nudge_instead_of_training(monkeypatch)
    home = tmp_path / "jane doe"
    home.mkdir()
    workshop = workshop_with_text(tmp_path / "lab")
    shutil.move(save_to_folder(workshop, "base", llama()), home / "base")
    (home / "diary.txt").write_text(prose(seed=1))
    data = {"files": [str(home / "diary.txt"), "text.txt"]}
    recipe = workshop.recipe(data=data, model={"from": "../jane doe/base"}, description="First.")
    built = workshop.build(recipe, "hf_export")
    assert "jane" not in built.fetch("README.md").read_text()
    config = built.read_json("config.json") | {"vision": {"_name_or_path": f"{home}/v", "n": 1}}
    tokenizer = built.read_json("tokenizer_config.json") | {"tokenizer_file": f"{home}/t.json"}
    old = {
        "README.md": f"# tiny\n\nFirst.\n\n- {home}/diary.txt",
        "config.json": json.dumps(config | {"teacher": f"{home}/big", "odd_token": "/a/b/"}),
        "tokenizer_config.json": json.dumps(tokenizer),
        "adapter/adapter_config.json": json.dumps({"base_model_name_or_path": f"{home}/base"}),
    }

    write_model(with_files(workshop, built, old), out := tmp_path / "out", "0", Title("b", "Next."))

    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert b"jane" not in path.read_bytes() and path.stat().st_nlink == 1, path
    card = (out / "model/README.md").read_text()
    for fact in ("# b\n\nNext.\n", "- diary.txt (", "- text.txt (", "the folder base ", "float32"):
        assert fact in card
    assert AutoModelForCausalLM.from_pretrained(out / "model").config.odd_token == "/a/b/"
    assert AutoTokenizer.from_pretrained(out / "model").eos_token
    assert rewritten_files(built, Title("tiny", "First.")) == {
        "README.md": built.fetch("README.md").read_bytes()
    }


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/jane doe/a.txt", "a.txt"),
        ("~jane/models/base/", "base"),
        ("file:///srv/a.txt", "a.txt"),
        ("../../jane/score.py:score", "score.py:score"),
        ("cache=/home/jane/c,rate=1/2", "cache=c,rate=1/2"),
        ("['/scratch/jane/a', 'b']", "['a', 'b']"),
        ("data/2026/a.txt", "data/2026/a.txt"),
        ("https://example.org/books/a.txt", "https://example.org/books/a.txt"),
    ],
)
def test_only_paths_that_lead_out_of_the_project_are_cut(text, shown):
    assert without_paths(text) == shown


def test_of_a_command_the_card_has_only_numbers(built_lab, monkeypatch):
    monkeypatch.setenv("OUR_API_KEY", "made-up-1234")
    store = built_lab.project.store
    params = {
        "command": ["python", "/home/jane/train.py"],
        "objective": "sft",
        "values": {"learning_rate": "0.003", "host": "jane.internal", "password": "123456"},
        "settings": {"cache": "/home/jane", "warmup": 7},
        "env": {"WHO": "jane"},
    }
    weights = current_artifact(store, "tiny", "weights").model_copy(update={"params": params})

    card = model_card(store, weights, {}, {}, 1, Title("a", "With made-up-1234."))

    assert "learning_rate | 0.003" in card and "warmup | 7" in card
    assert not [word for word in ("jane", "123456", "made-up") if word in card]
    assert says_no_more(card, card)
    for old, new in [("- data/", "- /data/"), ("# a\n", "# data\n"), ("| 7 |", "| jane |")]:
        assert not says_no_more(card.replace(old, new), card)
    assert is_unedited(card)
    assert not is_unedited(card + "Mine.") and not is_unedited(card.replace("# a", "# Mine"))


def get(lab, name, *flags):
    words = ["get", name, str(lab.root / "model"), "--project", str(lab.root), *flags]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_get_gives_a_shared_export_the_name_of_the_recipe_that_asks(lab, built_lab):
    lab.recipe("second", description="The second one.")

    got = json.loads(get(lab, "second", "--json").stdout)

    assert got["digest"] == built_lab.first_run["hf_export"]["digest"]
    assert "# second\n\nThe second one.\n" in (lab.root / "model/README.md").read_text()
    assert get(lab, "second").exit_code == 0


def test_get_leaves_no_file_that_would_load_an_earlier_model(lab):
    earlier = ["chat_template.jinja", "adapter_config.json", "model.safetensors.index.json"]
    mine = ["adapter_notes.txt", "models/old.safetensors"]
    for name in earlier + mine:
        lab.write(f"model/{name}", "Mine.")

    with pytest.raises(InputError, match="is of another model"):
        get(lab, "tiny")
    get(lab, "tiny", "--force")

    assert [name for name in earlier + mine if (lab.root / "model" / name).exists()] == mine


def test_get_leaves_no_part_of_a_file_on_a_full_disk(lab, monkeypatch):
    def fill_the_disk(path, mode="r", *others, **options):
        file = open_file(path, mode, *others, **options)
        if path.name == "model.safetensors.partial":
            with file:
                file.write(b"The start")
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    open_file = Path.open
    monkeypatch.setattr(Path, "open", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        get(lab, "tiny")

    assert not list((lab.root / "model").rglob("*.partial"))


def test_get_says_when_a_model_missed_a_gate_or_is_stale(lab):
    def said():
        got = json.loads(get(lab, "tiny", "--json").stdout)
        return got["stale"], len(got["missed_gates"]), got["rolled_back"]

    assert said() == (False, 0, False)
    lab.recipe(release={"require": {"bits_per_byte": "<= 0.1"}})
    Materializer(Resolver(lab.project)).materialize(StageRef("tiny", "report"), Observer())
    assert said() == (False, 1, False)
    lab.recipe(train={"seed": 7})
    assert said() == (True, 1, False)
