"""What the Dagster UI shows of a materialization."""

import base64
import os
import re
from typing import Any
from urllib.parse import quote

import dagster as dg

from weightline.base.links import REPORTS_URL, links_url
from weightline.base.units import format_bytes
from weightline.engine.materialize import Materialized
from weightline.engine.project import Project
from weightline.ml.evaluate.sample_text import prompt_and_completion
from weightline.stages import stage_named
from weightline.store.manifest import Manifest
from weightline.store.store import Store
from weightline.tracking.connection import is_databricks, is_sqlite

_SOURCES_SHOWN = 20
_LARGEST_PLOT = 200_000


def metadata_of(result: Materialized, project: Project) -> dict[str, Any]:
    """Dagster plots each number over time and partitions, and shows the rest in this order."""
    manifest = result.manifest
    metadata: dict[str, Any] = {"status": result.status}
    metadata |= {name: dg.MetadataValue.url(url) for name, url in _links(result, project).items()}
    if plots := _plots(manifest, project.store):
        metadata["plots"] = dg.MetadataValue.md(plots)
    metadata |= {
        **manifest.metrics,
        "size": format_bytes(manifest.size),
        "dagster/uri": dg.MetadataValue.path(result.uri),
        "uri": dg.MetadataValue.path(result.uri),  # The asset's table hides the one above.
        "key": manifest.key,
    }
    if model_uri := manifest.details.get("model_uri"):
        metadata["model_uri"] = model_uri
    if sample := _sample(manifest):
        metadata["sample"] = dg.MetadataValue.md(sample)
    metadata["params"] = dg.MetadataValue.json(manifest.params)  # Last, because it is long.
    return metadata


def _links(result: Materialized, project: Project) -> dict[str, str]:
    manifest, links = result.manifest, {}
    if stage_named(manifest.stage).judges:
        # With the embedded MLflow, it is `weightline ui` that shows the project.
        is_embedded = is_sqlite(project.tracking_uri)
        if reports := os.environ.get(REPORTS_URL) or (is_embedded and links_url(project.home)):
            links["report"] = f"{reports}/{manifest.key}"
    if result.tracking_url:
        links["mlflow"] = result.tracking_url
        if model := re.fullmatch(r"models:/(.+)/(\d+)", manifest.details.get("model_uri") or ""):
            server, name = result.tracking_url.partition("#")[0], quote(model[1], safe="")
            links["model_version"] = f"{server}#/models/{name}/versions/{model[2]}"
            if is_databricks(project.tracking_uri):
                workspace, path = server.partition("/ml/experiments/")[0], name.replace(".", "/")
                links["model_version"] = (
                    f"{workspace}/explore/data/models/{path}/version/{model[2]}"
                )
    if url := (manifest.details.get("pushed") or {}).get("url"):
        links["hub"] = url
    return links


def _plots(manifest: Manifest, store: Store) -> str:
    """In the text itself, because a browser can't reach the store."""
    files, images = {file.path: file for file in manifest.files}, []
    for title, path in manifest.details.get("plots", {}).items():
        file = files[path]
        if file.size <= _LARGEST_PLOT and (png := store.storage.read(str(file.stored_at))):
            name = re.sub(r"[^\w ,.-]", " ", title)
            data = base64.b64encode(png).decode()
            images.append(f"![{name}](data:image/png;base64,{data})")
    return "\n\n".join(images)


def _sample(manifest: Manifest) -> str:
    if samples := manifest.details.get("samples"):
        return "\n\n".join(fenced("".join(prompt_and_completion(each))) for each in samples)
    if stage_named(manifest.stage).pins_sources:
        names = [str(file.source) for file in manifest.files]
        more = [f"and {len(names) - _SOURCES_SHOWN:,} more"] * (len(names) > _SOURCES_SHOWN)
        return fenced("\n".join(names[:_SOURCES_SHOWN] + more))
    return ""


def fenced(text: str) -> str:
    """Markdown that shows the text as it is, whatever it holds."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
