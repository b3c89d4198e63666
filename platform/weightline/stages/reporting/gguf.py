"""What each GGUF file loses against the export."""

from weightline.base.units import format_bytes
from weightline.stages.reporting.page import Block, Cell, Note, Table
from weightline.store.manifest import Manifest


def gguf_blocks(gguf: Manifest | None) -> list[Block]:
    if gguf is None:
        return []
    figures, details = gguf.metrics, gguf.details
    rows: list[list[Cell | str]] = [
        [
            Cell(kind, code=True),
            format_bytes(int(figures[f"{kind}.bytes"])),
            f"{figures[f'{kind}.kl_divergence']:.4f}",
            f"{figures[f'{kind}.same_top_token']:.1%}",
            f"{figures[f'{kind}.perplexity_ratio'] - 1:+.1%}",
        ]
        for kind in gguf.params["types"]
    ]
    head = ["Type", "Size", "KL divergence", "Same next token", "Perplexity"]
    method = (
        f"Each file in llama.cpp against the export in float32, on {details['tokens']} tokens of a "
        "general text. The model's scores are those of the export."
    )
    return [Table(head, rows, numbers_from=1), Note(method), *map(Note, details["warnings"])]
