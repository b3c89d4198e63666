"""Every secret here is made up."""

import json
import os
import random

import pytest

from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError
from weightline.engine.left_out import left_out_notes
from weightline.job.stage import PlanContext
from weightline.ml.data.own_code import OwnCode
from weightline.ml.data.sources import private_files
from weightline.ml.data.sources.local import sweep
from weightline.ml.data.sources.remote import list_bucket
from weightline.ml.evaluate.tasks import tasks_of
from weightline.stages import stage_named
from weightline.stages.external.files import pin_folder
from weightline.store.shared import LocalFiles
from weightline.store.storage import Storage


def pem(kind):
    return f"-----BEGIN {kind}-----\n" + f"{'bWFkZSB1cA' * 6}\n" * 12 + f"-----END {kind}-----\n"


KEY = pem("RSA PRIVATE KEY")
PRIVATE = {
    "id_rsa": "made up",
    "keys/id_ed25519_work": "made up",
    "deploy": pem("OPENSSH PRIVATE KEY"),
    "tls.pem": pem("CERTIFICATE") + KEY,
    "my key.txt": KEY.replace("\n", "\r\n"),
    "prod.env": "MODE=made up",
    "secrets.yaml": "a: made up",
    "lab-0123456789ab.json": json.dumps({"type": "service_account", "private_key": KEY}, indent=1),
    "credentials": "[default]\naws_access_key_id = MADEUP\naws_secret_access_key = made/up+1234\n",
    "config.sh": '# Ours\nexport REGION="eu west"\nexport OPENAI_API_KEY=made-up-value\n',
    "hf_token.txt": f"hf_{'madeUp' * 6}\n",
    "token.json": '{"username": "me", "key": "0123456789abcdef"}',
    "me_accessKeys.csv": "Access key ID,Secret access key\nMADEUP,made-up\n",
    "db.conf": "url = postgresql://me:made-up@db/lab\n",
    "tools/pyvenv.cfg": "home = /usr/bin",
    "tools/bin/run.py": "print(1)",
    "py311/conda-meta/history": "made up",
    "py311/share/run.py": "print(2)",
    "lib/site-packages/six.py": "print(3)",
}
ORDINARY = {
    "tokens.txt": "the\nmiller\nmends\n",
    "secret_garden.txt": "The key was in the garden.\npassword: swordfish, said Mary.\n",
    "recipes/soup.yaml": "title: Soup\n",
    "env/climate.txt": "A folder's name makes no environment.",
    "answers.key": "1: a\n2: b\n",
    "ca.pem": pem("CERTIFICATE"),
    "code/secrets.py": "import os\n\ndef token():\n    return os.urandom(8)\n",
    "code/auth.py": "password = getpass()\napi_key = os.environ['API_KEY']\n",
    "code/test_ssh.py": f'KEY = """{KEY}"""\n' + "assert load(KEY)\n" * 100,
    "code/config.yaml": "eos_token: <|end|>\ntext_key: content\napi_key: ${API_KEY}\n",
    "code/pyproject.toml": "[project]\n",
    "ssh.md": "A key starts with\n-----BEGIN RSA PRIVATE KEY-----\nand must stay at home.",
    "leaks.jsonl": '{"text": "a", "password": "hunter2hunter2"}\n',
}


@pytest.fixture
def lab(tmp_path):
    lab = Workshop(tmp_path / "lab")
    for name, text in (PRIVATE | ORDINARY).items():
        lab.write(f"data/{name}", text)
    return lab


def recipe_of(lab, files, **more):
    return lab.recipe(data={"files": files} | more.pop("data", {}), model=TINY_LLAMA, **more)


def sources(lab, files, **more):
    corpus = lab.build(recipe_of(lab, files, **more), "corpus")
    return {file.source for file in corpus.files.values()}


def context(lab):
    return PlanContext(lab.store, LocalFiles(lab.root / "hashes.json"))


def notes(lab, stage="corpus"):
    return "\n".join(left_out_notes(lab.recipe(), stage_named(stage), lab.store.storage))


@pytest.mark.parametrize("files", [".", "**", "*", "../lab", "data", "data/**/*", "~/lab"])
def test_a_folder_gives_its_data_and_nothing_private(lab, files, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.root.parent))
    for name in ("weightline.yaml", "schemas/recipe.json", "requirements.txt", "mlruns/0/a.txt"):
        lab.write(name, "{}")

    found = {name.removeprefix("../lab/") for name in sources(lab, files)}

    assert found == {f"data/{name}" for name in ORDINARY}


def test_no_glob_takes_in_anything_private_or_drops_data_in_silence(lab):
    choose = random.Random(0).choice
    for _ in range(100):
        folders = [choose(["*", "**", "?*s", "[a-p]*"]) for _ in range(choose([0, 1, 2]))]
        glob = "/".join(["data", *folders, choose(["*", "*.py", "*.*", "*e*", "**", "id_*"])])
        left_out = {}

        found = {path.partition("/data/")[2] for path in sweep(lab.root, glob, left_out)}

        assert found <= ORDINARY.keys(), glob
        assert not [n for n in ORDINARY if f"{lab.root}/data/{n}".startswith(tuple(left_out))]


def test_the_notes_are_those_of_a_second_sweep_and_need_none(lab, monkeypatch):
    recipe, stage = recipe_of(lab, "data"), stage_named("corpus")
    request, expected = stage.request(recipe, {}, context(lab)), notes(lab)
    monkeypatch.delattr("weightline.engine.left_out.sweep")

    assert left_out_notes(recipe, stage, lab.store.storage, request) == [expected]
    assert "data/id_rsa" in expected


def test_a_file_that_passed_is_read_again_only_if_it_or_the_rules_change(lab, monkeypatch):
    def command():
        known = context(lab).local_files
        found = list(sweep(lab.root, "more", known=known))
        known.save()
        return found

    monkeypatch.setattr("weightline.store.shared._SETTLED_SECONDS", -1)
    lab.write("more/a.txt", "a" * len(KEY))
    file = lab.root / "more/a.txt"
    os.utime(file, (1, 1))
    assert command() == [str(file)]

    with monkeypatch.context() as stricter:
        stricter.setattr(private_files, "kind_by_content", lambda *_: "keys")
        assert command() == [str(file)]
        stricter.setattr(private_files, "rules_version", lambda: "later")
        assert command() == []

    file.write_text(KEY)
    assert command() == command() == []


def test_a_link_is_what_it_leads_to(lab):
    lab.write("more/a.txt", "Text.")
    (lab.root / "more/b.txt").symlink_to(lab.root / "data/prod.env")
    (lab.root / "more/c").symlink_to(lab.root / "data/tools")

    assert sources(lab, "more") == {"more/a.txt"}


def test_it_says_what_was_left_out_and_reads_what_is_named(lab):
    found = sources(lab, [".", "data/prod.env", "data/tools"], data={"exclude": "py311"})

    assert {"data/prod.env", "data/tools/bin/run.py"} <= found
    said = notes(lab)
    for part in ("tiny.yaml:", "data/id_rsa", "data/lib/site-packages/", "(recipes/tiny.yaml)"):
        assert part in said
    assert not [name for name in ("prod.env", "data/tools", "py311") if name in said]


def test_a_glob_of_nothing_else_is_refused_with_the_way_on(lab):
    with pytest.raises(InputError, match=r"only credentials \(data/prod.env\).* name it by itself"):
        sources(lab, "data/*.env")


def test_validation_and_task_folders_are_screened_too(lab):
    lab.write("a.txt", "Text.")
    task = {"tasks": {"mine": {"type": "bits_per_byte", "files": "data"}}}
    ordinary = {f"data/{name}" for name in ORDINARY}

    found = sources(lab, "a.txt", data={"validation_files": "data"}, evaluate=task)

    assert found == ordinary | {"a.txt"}
    assert tasks_of(lab.recipe())["mine"].paths.keys() == ordinary
    assert "evaluate.tasks.mine.files leaves out" in notes(lab, "evaluation")


def test_a_tasks_file_is_not_swept_into_training(lab):
    lab.write("copy.txt", ORDINARY["tokens.txt"])
    task = {"tasks": {"mine": {"type": "bits_per_byte", "files": "copy.txt"}}}

    assert "data/tokens.txt" not in sources(lab, "data", evaluate=task)
    assert "1 evaluation file out of training: data/tokens.txt" in lab.events[-1].data["text"]


def test_code_travels_without_secrets_and_with_what_it_needs(lab):
    lab.write("pyproject.toml", "[project]")
    recipe = lab.recipe(train={"command": "python train.py {output}", "source": "."})

    shipped = {file.path for file in pin_folder(recipe, ".", context(lab))}

    assert shipped == {"pyproject.toml", *(f"data/{name}" for name in ORDINARY)}
    assert "train.source leaves out" in notes(lab, "weights")


def test_a_rewards_folder_travels_without_secrets(lab):
    lab.write("data/score.py", "def score(completions): ...")
    train = {"objective": "grpo", "rewards": {"data/score.py:score": 1}}

    code = OwnCode(recipe_of(lab, "data", train=train), "data/score.py:score")

    shipped = {file.path for file in code.pin(context(lab).local_files)}
    assert shipped == {f"data/{name}" for name in ["score.py", *ORDINARY]}
    assert "data/prod.env" in notes(lab, "weights")


def test_a_folder_of_documents_is_not_trained_on_its_readme(lab):
    for name in ("README.md", "1.doc", "2.doc", "3.epub"):
        lab.write(f"books/{name}", "Text.")

    def obstacle(**data):
        recipe = recipe_of(lab, "books", data=data)
        return stage_named("corpus").request(recipe, {}, context(lab)).obstacle

    assert "3 documents or archives that can't be read" in obstacle()
    assert obstacle(exclude="*.doc") is None


@pytest.mark.parametrize("entry", ["", "**", "**/*.py"])
def test_a_buckets_folder_is_screened_alike(lab, monkeypatch, entry):
    """`tests/platform/store/test_bucket_sources.py` has the buckets themselves."""
    objects = {f"data/{name}": text for name, text in (PRIVATE | ORDINARY).items()}
    objects |= {"weightline.yaml": "store: a", "recipes/a.yaml": "model: a"}
    infos = {key: {"type": "file", "size": len(v), "ETag": "1"} for key, v in objects.items()}
    monkeypatch.setattr(Storage, "info", lambda _, path: infos.get(path))
    monkeypatch.setattr(Storage, "infos", lambda _, path: {} if path else infos)
    monkeypatch.setattr(Storage, "read", lambda _, path: objects[path].encode())
    left_out = {}

    files, _ = list_bucket(f"s3://b/{entry}", lab.store.storage, left_out=left_out)

    expected = {name for name in ORDINARY if name.endswith(".py") or ".py" not in entry}
    assert {file.url.removeprefix("s3://b/data/") for file in files} == expected
    assert left_out["s3://b/data/py311/"] == "environments"
    assert list_bucket("s3://b/data/prod.env", lab.store.storage)[0]
