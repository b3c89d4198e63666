"""`history`, `--key`, `--alias` and `lineage --file`, on the real engine with instant jobs."""

import json

import pytest

from support.frozen import VERSIONS, FrozenLab
from support.stages import prose
from support.team import Team
from weightline.base.errors import InputError
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.observer import Observer
from weightline.recipe.overrides import Overrides
from weightline_jobs.cli.history import history as history_command


@pytest.fixture
def team(tmp_path, built_lab, monkeypatch):
    return Team(tmp_path, built_lab, monkeypatch)


@pytest.fixture
def lab(team, monkeypatch):
    monkeypatch.setattr("weightline_jobs.cli.options.invocation.project", None)
    member = team.member("lab")
    monkeypatch.chdir(member.root)
    return member


def keys_of(run):
    return {stage: manifest.key for stage, manifest in run.items()}


def history(lab, *words):
    return lab.ask("history", *words)["models"]


def learners(lab, path):
    models = lab.ask("lineage", "--file", path)["models"]
    return [(each["recipe"], each["through"], each["present_content"]) for each in models]


def test_every_model_is_listed_with_its_changes_and_reached_by_any_of_its_keys(lab, capsys):
    first = lab.run()
    lab.recipe(train={"learning_rate": 0.02})
    second = lab.run()
    lab.write("data/a.txt", prose() + "More.")
    third = lab.run()
    trial = lab.run("tiny", "weights", "train.seed=7")
    lab.write("data/a.txt", prose())
    lab.run()
    (lab.root / "recipes/tiny.yaml").unlink()

    models = history(lab, "tiny")

    assert [each["keys"] for each in models] == list(map(keys_of, [first, second, third, trial]))
    assert [each["changes"] for each in models] == [
        [],
        ["train.learning_rate: 0.01 → 0.02"],
        ["data/a.txt changed"],
        ["model.seed: 42 → 7", "train.seed: 42 → 7"],
    ]
    assert [each["current"] for each in models] == [False, True, False, False]
    assert models[0]["scores"] == first["evaluation"].metrics and models[3]["scores"] == {}
    history_command("tiny")
    assert "tiny  trial, no export\n    model.seed: 42 → 7; train" in capsys.readouterr().out

    export = first["hf_export"].key
    for stage in ("weights", "hf_export", "evaluation", "report"):
        assert lab.ask("show", "tiny", "--key", first[stage].key[:8].upper())["key"] == export
    assert lab.ask("show", "--key", export)["key"] == export
    chain = lab.ask("lineage", "--key", export)["artifacts"]
    assert {each["key"] for each in chain} == set(keys_of(first).values())
    compared = lab.ask("compare", "tiny", "--key", export, "--key", third["weights"].key)["models"]
    assert [each["params"]["train.learning_rate"] for each in compared] == [0.02, 0.01, 0.02]

    shared = first["dataset"].key
    assert lab.ask("show", "tiny/dataset", "--key", shared)["key"] == shared
    every = [key for each in models for key in each["keys"].values()]
    common = next(c for c in "0123456789abcdef" if len({k for k in every if k[0] == c}) > 1)
    refusals = {
        ("tiny", "--key", shared): "went into 2 models",
        ("tiny", "--key", common): "Give more of it",
        ("tiny", "--key", "0" * 20): "no model of tiny has a key",
        ("tiny", "--key", ""): "is not the start of a key",
        ("tiny", "--key", trial["weights"].key): "has no hf_export. It has corpus",
        ("tiny", "--key", export, "--set", "train.seed=1"): "Leave out --set",
        ("tinny", "--key", export): "Did you mean tiny",
        ("tiny", "--alias", "champion"): "no release yet",
        (): "name a recipe",
    }
    for words, message in refusals.items():
        with pytest.raises(InputError, match=message):
            lab.ask("show", *words)


def test_another_evaluation_is_no_other_model_and_the_earlier_one_is_still_reached(lab):
    first = lab.run()
    lab.recipe(evaluate={"max_new_tokens": 3})
    second = lab.run()

    [model] = history(lab, "tiny")

    assert model["keys"] == keys_of(second)
    earlier = first["evaluation"].key
    assert lab.ask("show", "tiny/evaluation", "--key", earlier)["key"] == earlier
    assert lab.ask("compare", "--key", earlier)["models"][0]["keys"]["evaluation"] == earlier


def test_models_that_gc_took_keep_their_keys_changes_and_scores(lab, monkeypatch):
    first = lab.run()
    lab.run("tiny", None, "train.seed=7")
    lab.recipe(train={"max_steps": 10})
    lab.run()
    before = history(lab, "tiny")
    for use in (lab.root.parent / "store/uses").iterdir():  # This process would hold them.
        use.unlink()

    lab.ask("gc", "--older-than", "0s", "--superseded")

    removed = [True, True, False]
    expected = [each | {"removed": gone} for each, gone in zip(before, removed, strict=True)]
    assert history(lab, "tiny") == expected
    assert learners(lab, "data/a.txt") == [("tiny", "data", True)] * 3
    with pytest.raises(InputError, match="was removed from the store"):
        lab.ask("get", "tiny", "model", "--key", first["weights"].key)

    for note in (lab.root.parent / "store").glob("projects/*/models/tiny/*"):  # As under 0.1.0.
        note.unlink()
    trial = history(lab, "tiny")[0]
    assert trial["removed"] and trial["keys"] == before[1]["keys"]


def test_a_file_is_followed_through_mixtures_parents_renames_and_its_deletion(lab):
    for name in ("b", "c", "held"):
        lab.write(f"more/{name}.txt", prose() + name)
    mixture = [{"files": "more/b.txt", "weight": 1}, {"files": "more/c.txt", "weight": 1}]
    lab.recipe("mixed", data={"files": None, "mixture": mixture})
    own = {"data": {"files": "more/c.txt"}, "train": {"max_length": 32, "max_steps": 5}}
    lab.recipe("child", own, model={"from": "recipe:tiny"})
    lab.recipe("grandchild", own, model={"from": "recipe:child"})
    lab.recipe("words", data=own["data"], tokenizer={"from": "recipe:tiny", "vocab_size": None})
    lab.recipe(
        "judged", data={**own["data"], "validation": None, "validation_files": "more/held.txt"}
    )
    for name in ("grandchild", "mixed", "words", "judged"):
        lab.run(name, "hf_export")
    family = [("tiny", "data"), ("child", "parent"), ("grandchild", "parent")]
    family += [("words", "tokenizer")]

    assert learners(lab, "data/a.txt") == [(*each, True) for each in family]
    assert learners(lab, lab.root / "more/b.txt") == [("mixed", "data", True)]
    assert learners(lab, "more/held.txt") == []

    renamed = (lab.root / "data/a.txt").rename(lab.root / "data/z.txt")
    lab.run("tiny", "hf_export")  # It reuses everything, so no manifest has the new name.
    renamed.write_text(prose() + "Corrected.")
    lab.run("tiny", "hf_export")
    earlier = [(*each, False) for each in family]
    assert learners(lab, "data/z.txt") == [*earlier, ("tiny", "data", True)]
    renamed.unlink()
    assert learners(lab, "data/z.txt") == [*earlier, ("tiny", "data", False)]
    assert learners(lab, "data/a.txt") == earlier
    for path, message in {"data/y.txt": "Did you mean", "more": "is a folder"}.items():
        with pytest.raises(InputError, match=message):
            learners(lab, path)


def test_partitions_are_listed_and_a_continued_one_has_learnt_from_those_before(lab):
    months = ["2020-01-01", "2020-02-01", "2020-03-01"]
    every = {"every": "month", "start": months[0], "continue_from": "previous"}
    lab.recipe(data={"files": "data/{partition}.txt"}, partitions=every)
    for month in months:
        lab.write(f"data/{month}.txt", prose() + month)
        resolver = Resolver(lab.project, "tiny", Overrides(partition=month))
        materializer = Materializer(resolver)
        for ref in build_order(resolver.recipe, "tiny", "hf_export"):
            materializer.materialize(ref, Observer())

    models = history(lab, "tiny")

    assert [(each["partition"], each["current"]) for each in models] == [(m, True) for m in months]
    assert history(lab, "tiny", "--partition", months[1]) == [models[1]]
    assert models[1]["changes"] == [
        f"data/{months[1]}.txt added",
        f"data/{months[0]}.txt removed",
        f'model.from: unset → "tiny {months[0]}"',
    ]
    assert lab.ask("show", "tiny", "--key", models[0]["key"])["made"]["partition"] == months[0]
    found = lab.ask("lineage", "--file", f"data/{months[1]}.txt")["models"]
    assert [(each["key"], each["through"]) for each in found] == [
        (models[1]["key"], "data"),
        (models[2]["key"], "parent"),
    ]


def test_another_projects_file_of_the_same_name_is_another_file(team, lab):
    other = team.member("other")
    other.write("data/a.txt", prose() + "Theirs.")
    other.run("tiny", "hf_export")
    other.write("data/a.txt", prose())
    theirs = other.run("tiny", "hf_export", "train.seed=1")["hf_export"]
    lab.run("tiny", "hf_export")

    found = lab.ask("lineage", "--file", "data/a.txt")

    assert len(found["models"]) == 1
    assert [each["key"] for each in found["other_exports"]] == [theirs.key]


@pytest.mark.slow
def test_an_alias_follows_releases_and_rollbacks(lab):
    lab.recipe(release={"alias": "champion"})
    first = lab.run()["hf_export"].key
    lab.recipe(release={"alias": "champion"}, train={"seed": 7})
    second = lab.run()["hf_export"].key
    assert lab.ask("show", "tiny", "--alias", "champion")["key"] == second

    lab.ask("rollback", "tiny")

    assert lab.ask("show", "tiny", "--alias", "champion")["key"] == first
    releases = [release for each in history(lab, "tiny") for release in each["releases"]]
    states = [(each["version"], each["has_alias"], each["rolled_back"]) for each in releases]
    assert states == [(1, True, False), (2, False, True)]


def test_the_models_of_the_first_release_are_found(tmp_path):
    lab = FrozenLab(VERSIONS[0], tmp_path / "lab")

    [base] = history(lab, "base")

    assert [(each["version"], each["has_alias"]) for each in base["releases"]] == [(1, True)]
    assert base["scores"]["bits_per_byte"] == pytest.approx(5.1358, abs=1e-4)
    assert history(lab, "unfinished") == []
    for file, recipes in {"data/a.txt": ["unfinished"], "questions.csv": []}.items():
        found = lab.ask("lineage", "--file", lab.root / file)["unfinished"]
        assert [each["recipe"] for each in found] == recipes
    assert learners(lab, lab.root / "questions.csv") == [("tuned", "data", True)]
    assert ("tuned", "parent", True) in learners(lab, lab.root / "data/a.txt")
    assert (
        lab.ask("get", "--key", base["keys"]["weights"], tmp_path / "model")["key"] == base["key"]
    )
    assert json.loads((tmp_path / "model/config.json").read_text())["model_type"] == "llama"
