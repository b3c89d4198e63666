"""The rewards that recipes/grpo.yaml names. Replace them with your own.

Each gets the model's replies as `texts`, and returns a number for each: the higher, the better.
An argument with the name of a column of the data gets that column's value for each reply.
"""

import re

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def correct(texts: list[str], answer: list[str]) -> list[float]:
    """1 if the last number in the reply is the row's answer, and otherwise 0."""
    rewards = []
    for text, expected in zip(texts, answer, strict=True):
        numbers = _NUMBER.findall(text)
        rewards.append(1.0 if numbers and float(numbers[-1]) == float(expected) else 0.0)
    return rewards


def brief(texts: list[str], limit: int = 150) -> list[float]:
    """Falls from 1 to 0 as the reply grows to `limit` characters.

    A reply without a number gets 0, or the model would learn to say nothing.
    """
    return [max(0.0, 1 - len(text) / limit) if _NUMBER.search(text) else 0.0 for text in texts]
