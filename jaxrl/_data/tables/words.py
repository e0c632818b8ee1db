"""Takes the names of columns apart, so that spelling does not matter."""

import functools
import re
from collections.abc import Sequence

_PRIME = re.compile(r"(?<=\w)['\u2019\u2032](?![^\W\d_])")
_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=[^\W\d])")


@functools.lru_cache(2**16)
def split(name: str) -> tuple[str, ...]:
    """In lower case: "nextObs[0]" is next, obs, 0. "s'" is s, prime, and "s(t+1)" is s, tp1."""
    name = re.sub(r"(?i)t ?\+ ?1", "tp1", name)
    name = name if name.lstrip().startswith("'") else _PRIME.sub("_prime", name)
    return tuple(word.casefold() for word in _BREAK.split(name) if word)


def plain(name: str) -> str:
    """Without letter case, spacing or punctuation: "Next Obs[0]" and "nextObs_0" are one name."""
    return "".join(split(name))


def are_numbered(names: Sequence[str]) -> bool:
    parts = [re.fullmatch(r"((?:tp1|\D)*)\d+", plain(name)) for name in names]
    return all(parts) and len({part[1] for part in parts if part}) == 1


def in_order(names: list[str]) -> list[str]:
    """By number if they are numbered alike, so that obs_2 comes before obs_10."""
    if not are_numbered(names):
        return names
    return sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])


def listed(names: Sequence[str], most: int = 30) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")
