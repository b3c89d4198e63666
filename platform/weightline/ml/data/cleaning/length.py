"""Drops rows with too little text."""

from dataclasses import dataclass

from weightline.ml.data.cleaning.step import Content, Filter


@dataclass
class MinCharacters(Filter):
    fewest: int

    def reason_to_drop(self, content: Content) -> str | None:
        return "min_characters" if len(content.text.strip()) < self.fewest else None
