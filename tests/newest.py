"""Prints what the tests need, without the upper bounds, for `make newest`."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


def of_extra(name):
    for line in PROJECT["optional-dependencies"][name]:
        if own := re.fullmatch(r"weightline\[(.+)\]", line):
            for other in own[1].split(","):
                yield from of_extra(other)
        else:
            yield line


def tested_requirements():
    return sorted({*PROJECT["dependencies"], *of_extra("dev")})


def unbounded(line):
    return re.sub(r",<[\d.]+|<[\d.]+,", "", line)


if __name__ == "__main__":
    print(*map(unbounded, tested_requirements()), sep="\n")
