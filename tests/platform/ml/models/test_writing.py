"""A model that is written tensor by tensor is the one that `save_pretrained` writes."""

import weakref

import pytest
import torch

from support.families import FAMILIES, save_family, tensors_in, tiny_model
from weightline.ml.models import writing
from weightline.ml.models.loading import load_model


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_model_has_the_bytes_that_transformers_gives_it(family, tmp_path):
    save_family(family, tmp_path / "source")
    model = load_model(tmp_path / "source", dtype="float32")

    writing.write_model(model, lambda _, held: held.detach().clone(), tmp_path / "ours")

    model.save_pretrained(tmp_path / "theirs")
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")


@pytest.mark.parametrize("tied", [True, False])
def test_a_large_model_is_never_held_whole_and_loads_from_its_files(tied, tmp_path, monkeypatch):
    model = tiny_model("Qwen3 MoE", num_hidden_layers=12, tie_word_embeddings=tied)
    size = sum(each.nbytes for each in model.parameters())
    monkeypatch.setattr(writing, "FILE_BYTES", size // 10)
    given, held_bytes = [], []

    def read(_, held):
        whole = held.detach().clone()
        given.append((weakref.ref(whole.untyped_storage()), whole.nbytes))
        held_bytes.append(sum(count for storage, count in given if storage() is not None))
        return whole

    writing.write_model(model, read, tmp_path)

    assert size / 20 < max(held_bytes) < size / 2
    assert ("lm_head.weight" in tensors_in(tmp_path)) != tied
    loaded = load_model(tmp_path, dtype="auto")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
