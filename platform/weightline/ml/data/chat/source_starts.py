"""Notes where each source of a mixture begins among the stored examples, for `preview`."""

from collections.abc import Iterable, Iterator

from weightline.ml.data.chat.files import STARTS_KEPT
from weightline.ml.data.chat.row_format import RowFormat, StoredRow


class SourceStarts:
    """Packing reorders rows, so they are recognized by their tokens."""

    def __init__(self, row_format: RowFormat, sources: int) -> None:
        self._format = row_format
        self._awaited: dict[tuple[int, ...], list[int]] = {}
        self._taken = [0] * sources
        self.numbers: list[list[int]] = [[] for _ in range(sources)]

    def expect(self, source: int, row: StoredRow) -> None:
        if len(self._taken) > 1 and self._taken[source] < STARTS_KEPT:
            self._taken[source] += 1
            first = next(self._format.sequences(next(self._format.split(row))))
            self._awaited.setdefault(tuple(first.ids), []).append(source)

    def watch(self, examples: Iterable[StoredRow]) -> Iterator[StoredRow]:
        for number, example in enumerate(examples):
            for sequence in self._format.sequences(example) if self._awaited else ():
                for source in self._awaited.pop(tuple(sequence.ids), ()):
                    if number not in self.numbers[source]:
                        self.numbers[source].append(number)
            yield example
