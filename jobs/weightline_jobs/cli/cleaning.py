"""Prints what cleaning has dropped, and how long the rows are."""

import math

import typer

from weightline.ml.data.cleaning import summary
from weightline.ml.data.cleaning.tally import Tally
from weightline_jobs.cli.output import count_of, printable

_BAR = 30


def print_cleaning(tally: Tally) -> None:
    made = f", of which the transform made {summary.total(tally):,}" if tally.added else ""
    read = f"{count_of(tally.read, 'row')} read{made}"
    typer.secho(f"── cleaning: {read}, {tally.kept:,} kept", bold=True)
    for reason, rows in summary.reasons(tally):
        print(printable(f"{reason}: {rows:,} dropped ({rows / summary.total(tally):.1%})"))
        for row in tally.examples.get(reason, []):
            print(printable("   " + ": ".join(filter(None, [summary.place_of(row), row.excerpt]))))
    for name, count in sorted(tally.counts.items()):
        print(f"{name}: {count:,}")
    classes = list(summary.length_classes(tally))
    width = max(map(len, ["characters", *(each.characters for each in classes)]))
    most = max((each.kept + each.dropped for each in classes), default=0)
    print(f"\n{'characters':>{width}} {'kept':>11} {'dropped':>11}")
    for characters, kept, dropped in classes:
        bar = "█" * math.ceil(_BAR * kept / most) + "░" * math.ceil(_BAR * dropped / most)
        print(f"{characters:>{width}} {kept:>11,} {dropped:>11,}  {bar}".rstrip())
    print()
