"""A module's name that has gone stale would only make runs slower, so nothing else would fail."""

import importlib.util

from weightline.engine.graph import build_order
from weightline.engine.plan import make_plan
from weightline.engine.preloading import imports_of
from weightline.engine.resolver import Resolver


def test_every_module_exists_and_only_stages_with_models_wait_for_torch(empty_lab):
    resolver = Resolver(empty_lab.project, "tiny")
    plan = make_plan(resolver, build_order(resolver.recipe, "tiny"))

    imports = {each.ref.stage: imports_of(each) for each in plan}

    assert all(importlib.util.find_spec(name) for names in imports.values() for name in names)
    assert all("torch" in imports[name] for name in ("init_checkpoint", "hf_export", "evaluation"))
    assert "transformers.trainer" in imports["weights"]
    assert "torch" not in imports["tokenizer"] + imports["dataset"]
