"""docs/reference/settings.md: every key of weightline.yaml, from the schema that editors get."""

from manual.reference import key_tables
from weightline.engine.schema import settings_schema

_START = """\
<!-- Generated from the docstrings of `Settings` and its sections by `make reference`. -->

# Settings in weightline.yaml

`weightline.yaml` says where a project's results are stored, where they are tracked, and where its
jobs run. This page lists every key of that file. [Recipe keys](recipe.md) lists those of a recipe.

- A key whose default is blank is optional. `null` gives any key its default.
- "Text or list" is one value, or a list of several.
- A section has the keys that its table lists. A mapping has names of your choice.
- A size has a unit. `500GB` and `2G` count in thousands, and `64Gi` in 1024s.
- `${VAR}` in a value is filled in from the environment of the machine that reads the file. If `VAR`
  is not set, that is an error, unless you write `${VAR:-default}`. `$${VAR}` gives `${VAR}` itself.

"""
_PAGES = {
    "Top level": {
        "The store": "store.md",
        "Tracking and notifications": "reports.md",
        "What they are sent": "reference/tracking.md",
    },
    "mlflow": {"Databricks": "reports.md#watch-the-curves-in-mlflow"},
    "also_track": {"Mirrors": "reports.md#watch-the-curves-in-mlflow"},
    "clusters.NAME": {"Planning": "planning.md"},
    "clusters.NAME.gpu_specs": {"The GPUs that weightline knows": "reference/clusters.md#gpus"},
    "kind: kubernetes": {"Kubernetes": "kubernetes.md"},
    "kind: slurm": {"SLURM": "slurm.md"},
    "kind: docker": {"Docker": "docker-and-vertex.md"},
    "kind: vertex": {"Vertex AI": "docker-and-vertex.md"},
}


def page() -> str:
    see = key_tables.see_also(_PAGES)
    text = key_tables.markdown(key_tables.tables(settings_schema()), see)
    # No table of `clusters` stands above it, so it would seem to be part of `also_track`.
    return _START + text.replace("### clusters.NAME\n", "## clusters.NAME\n")
