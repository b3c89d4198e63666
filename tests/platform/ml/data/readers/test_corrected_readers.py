"""What an earlier release may have misread is built again, and nothing else."""

import json

import pytest

from support.stages import TINY_LLAMA, Workshop, prose
from weightline.ml.data import split
from weightline.ml.data.readers import formats
from weightline.ml.evaluate.tasks import tasks_of
from weightline.stages.tokenizer import TokenizerStage

ROWS = {"a.csv": "text\n" + prose(), "a.txt": prose()}
LINES = prose().replace(",", "").splitlines()
OTHERS = {
    "columns.csv": "id,Text\r\n" + "".join(f"1,{line}\r\n" for line in LINES),
    "bars.csv": "id|text\n" + "".join(f"1|{line}\n" for line in LINES),
    "array.json": json.dumps(LINES),
    "object.json": json.dumps({"data": LINES}),
}


@pytest.mark.parametrize(
    ("name", "encoding", "is_rebuilt"),
    [
        ("a.csv", None, True),
        ("a.txt", "gb18030", True),
        ("a.txt", "cp1252", False),
        ("columns.csv", None, False),
        ("bars.csv", None, True),
        ("array.json", None, False),
        ("object.json", None, True),
    ],
)
def test_tokens_are_rebuilt_past_their_memos(tmp_path, monkeypatch, name, encoding, is_rebuilt):
    lab = Workshop(tmp_path)
    lab.write(name, (ROWS | OTHERS)[name])
    data = {"files": name, "encoding": encoding}
    recipe = lab.recipe(data=data, tokenizer={"vocab_size": 300}, model=TINY_LLAMA)

    def built():
        keys = [lab.build(recipe, stage).manifest.key for stage in ("tokenizer", "dataset")]
        return [*keys, sorted(lab.store.storage.children("shared/memos"))]

    with monkeypatch.context() as earlier:
        for module in (formats, split):
            earlier.setattr(module, "reader_version", lambda *_: None)
        earlier.setattr(
            TokenizerStage, "_with_pattern", lambda _, with_the_first, *__: with_the_first
        )
        before = built()

    assert [old != new for old, new in zip(before, built(), strict=True)] == [is_rebuilt] * 3


def test_a_task_is_scored_again_only_if_its_files_may_have_been_misread(tmp_path):
    lab = Workshop(tmp_path)
    for name, content in ROWS.items():
        lab.write(name, content)
    tasks = {name[2:]: {"type": "bits_per_byte", "files": name} for name in ROWS}
    recipe = lab.recipe(data={"files": "a.txt"}, model=TINY_LLAMA, evaluate={"tasks": tasks})

    keyed = [name for name, task in tasks_of(recipe).items() if task.params.reader_version]

    assert keyed == ["csv"]
