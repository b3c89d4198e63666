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


def brief(texts: list[str], answer: list[str], limit: int = 100) -> list[float]:
    """Falls from 1 to 0 as the reply grows to `limit` characters.

    A wrong reply gets 0, or the model would learn to stop before it has answered.
    """
    marked = zip(texts, correct(texts, answer), strict=True)
    return [is_right * max(0.0, 1 - len(text) / limit) for text, is_right in marked]
