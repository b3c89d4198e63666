import subprocess
import sys

import pytest

from support.stages import TINY_LLAMA, Workshop, prose
from support.tokenizers import save_tokenizer
from weightline.base.errors import InputError
from weightline.engine.retention.verify import Verifier, repair
from weightline.job.task import Attempt, Task
from weightline.ml.data.tokenizer import bpe
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.stages.tokenizer import TokenizerStage


def build(shop, tokenizer=None, name="tiny", **data):
    data = {"files": "a.txt", **data}
    tokenizer = tokenizer or {"vocab_size": 400}
    return shop.build(
        shop.recipe(name, data=data, tokenizer=tokenizer, model=TINY_LLAMA), "tokenizer"
    )


@pytest.fixture
def shop(tmp_path):
    shop = Workshop(tmp_path)
    shop.write("a.txt", prose())
    return shop


def test_transformers_loads_a_trained_tokenizer_and_agrees_with_it(shop):
    from transformers import AutoTokenizer

    built, text = build(shop), "Zoë's  1234 nets , 日本語\n\n\tend "
    loaded = AutoTokenizer.from_pretrained(built.folder())

    assert loaded.encode(text) == Encoder(built.folder()).encode_prompt(text)
    assert loaded.decode(loaded.encode(text)) == text
    assert loaded.encode("<|endoftext|><|im_start|><|im_end|>") == [0, 1, 2]
    assert built.manifest.metrics == {"vocab_size": len(loaded)}
    assert built.manifest.details == {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}


def test_training_and_tokenizing_import_neither_torch_nor_transformers():
    modules = (
        "weightline.stages.tokenizer, weightline.ml.data.tokenizer.bpe, "
        "weightline.ml.data.pretraining.build"
    )
    code = f"import sys, {modules}; print({{'torch', 'transformers'}} & sys.modules.keys())"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_held_out_text_leaves_no_trace_in_the_tokenizer(shop):
    text, digests = prose(), set()
    for word in ("quux", "zork"):
        shop.write("a.txt", text + (f" {word}" * len(text))[: len(text)])
        digests.add(build(shop, validation=0.5).manifest.digest)
    shop.write("a.txt", text)
    shop.write("b.txt", " quux" * 1000)
    digests.add(build(shop, validation_files="b.txt").manifest.digest)

    assert len(digests) == 1
    assert build(shop, files=["a.txt", "b.txt"], validation=0).manifest.digest not in digests


def test_a_huge_corpus_is_sampled_from_all_its_files(shop, monkeypatch):
    monkeypatch.setattr(bpe, "SAMPLE_CHARACTERS", 2000)
    monkeypatch.setattr(bpe, "_BLOCK_CHARACTERS", 100)
    shop.write("a.txt", " first" * 200 + " unread" * 5000)
    shop.write("b.txt", " second" * 200 + " unread" * 5000)

    encoder = Encoder(build(shop, files=["a.txt", "b.txt"]).folder())

    assert len(encoder.encode_prompt(" first second")) == 2
    assert len(encoder.encode_prompt(" unread")) > 4


def test_a_long_word_is_learnt_from_in_parts(shop):
    shop.write("a.txt", f"{'=' * 5000} {'ab' * 2500} " * 3)

    assert Encoder(build(shop).folder()).token_bytes().max() == 64


def build_as_before(shop, monkeypatch, **data):
    with monkeypatch.context() as patch:
        patch.setattr(TokenizerStage, "_with_pattern", lambda _, earlier, *__: earlier)
        if "files" in data:
            patch.setattr("weightline.stages.tokenizer.corpus_reader_version", lambda *_: None)
        return build(shop, **data).manifest


def test_a_tokenizer_with_the_first_pattern_stays_until_its_text_changes(shop, monkeypatch):
    before = build_as_before(shop, monkeypatch)

    assert build(shop).manifest == before
    shop.write("a.txt", prose(seed=1))
    assert Encoder(build(shop).folder()).speed_up(pytest.fail)


def test_one_with_the_first_pattern_comes_back_the_same_after_a_repair(shop, monkeypatch):
    before = build_as_before(shop, monkeypatch)
    task = Task(**before.model_dump(include={"stage", "version", "key", "params", "made"}))
    Attempt(shop.store, before.key, 1).record(task)
    shop.store.storage.write(f"{before.folder}/tokenizer.json", b"damaged")
    (verifier := Verifier(shop.store)).damage()
    repair(shop.store, verifier)
    assert shop.store.manifest("tokenizer", before.key) is None

    again = build(shop).manifest

    assert (again.key, again.digest) == (before.key, before.digest)


def test_each_pattern_has_its_own_key_and_an_older_release_displaces_nothing(shop, monkeypatch):
    new = build(shop).manifest
    old = build_as_before(shop, monkeypatch)

    assert old.key != new.key and old.digest != new.digest
    assert build(shop).manifest == new


def test_one_that_may_have_misread_its_files_comes_out_the_same_if_it_did_not(shop, monkeypatch):
    shop.write("a.tsv", "id\ttext\n" + "".join(f"1\t{line}\n" for line in prose().splitlines()))
    before = build_as_before(shop, monkeypatch, files="a.tsv")

    again = build(shop, files="a.tsv").manifest

    assert again.key != before.key and again.digest == before.digest


def test_a_given_tokenizer_depends_on_neither_the_corpus_nor_its_place(tmp_path):
    manifests = []
    for seed, name in enumerate(("here", "thère too")):
        shop = Workshop(tmp_path / name)
        shop.write("a.txt", prose(seed=seed))
        save_tokenizer(shop.root / f"given{seed}", bos=True)
        manifests.append(build(shop, {"from": f"given{seed}"}).manifest)

    assert len({(manifest.key, manifest.digest) for manifest in manifests}) == 1
    assert manifests[0].details == {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def test_a_recipe_inherits_its_parents_tokenizer(shop):
    parent = build(shop, name="base").manifest
    child = shop.recipe("child", model={"from": "recipe:base@5"})

    for heir in (shop.build(child, "tokenizer"), build(shop, {"from": "recipe:base"})):
        assert (heir.manifest.digest, heir.manifest.details) == (parent.digest, parent.details)


def test_an_unusable_tokenizer_is_refused_where_the_recipe_names_it(shop):
    folder = save_tokenizer(shop.root / "given", eos_token=None)
    with pytest.raises(InputError, match=r"tiny.yaml:\d+: tokenizer.from is given, .*eos_token"):
        build(shop, {"from": "given"})

    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="is given, whose tokenizer does not load"):
        build(shop, {"from": "given"})


def test_a_bad_row_met_while_training_is_named(shop):
    shop.write("a.jsonl", '{"text": "fine"}\n' * 5000 + '{"text": \n')

    with pytest.raises(InputError, match=r"^a\.jsonl:5001: "):
        build(shop, files="a.jsonl", validation=0)


@pytest.mark.servers
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_hub_tokenizer_encodes_a_long_text_as_transformers_does(shop, name):
    from transformers import AutoTokenizer

    encoder, text = Encoder(build(shop, {"from": name}).folder()), prose(5000)
    original = AutoTokenizer.from_pretrained(name)

    encoded = encoder.encode_pieces(list(encoder.pieces([text])))

    expected = [*original.encode(text, add_special_tokens=False), original.eos_token_id]
    assert len(encoded) > 1
    assert [token for ids in encoded for token in ids] == expected
