"""What cleaning has dropped, and how long the rows are."""

from weightline.ml.data.cleaning import summary
from weightline.stages.reporting.page import Block, Cell, Facts, Note, Table
from weightline.store.ancestry import Ancestry


def cleaning_blocks(ancestry: Ancestry) -> list[Block]:
    if (cleaned := summary.cleaning_in(ancestry)) is None:
        return []
    tally = cleaned.tally
    figures = {"Rows read": tally.read, "Made by the transform": tally.added, "Kept": tally.kept}
    figures |= {name[0].upper() + name[1:]: count for name, count in sorted(tally.counts.items())}
    blocks: list[Block] = [
        *map(Note, cleaned.warnings),
        Facts({name: f"{count:,}" for name, count in figures.items() if count}),
    ]
    if reasons := summary.reasons(tally):
        counts = [
            [name, f"{rows:,}", f"{rows / summary.total(tally):.1%}"] for name, rows in reasons
        ]
        examples: list[list[Cell | str]] = [
            [Cell(name, note=summary.place_of(row)), row.excerpt]
            for name, _ in reasons
            for row in tally.examples.get(name, [])
        ]
        blocks.append(Table(["Dropped for", "Rows", "Share"], counts, numbers_from=1))
        blocks.append(Table(["Example of", "Its start, redacted"], examples))
    lengths = [
        [each.characters, f"{each.kept:,}", f"{each.dropped:,}"]
        for each in summary.length_classes(tally)
    ]
    return [*blocks, Table(["Characters", "Kept", "Dropped"], lengths, numbers_from=1)]
