"""Which saved table belongs to which embedding."""

import collections
import warnings
from collections.abc import Iterable

from .._errors import InvalidInputError


def table_name(position: int) -> str:
    """What the embedding at `position` of an optimizer is called in its checkpoint."""
    return f"table{position or ''}"


def _unique_endings(names: list[str], positions: Iterable[int], depth: int) -> dict[str, int]:
    """The last `depth` parts of those names that they tell apart. Bare numbers are positions, not names."""
    endings = {position: ".".join(names[position].split(".")[-depth:]) for position in positions}
    counts = collections.Counter(endings.values())
    return {
        end: position for position, end in endings.items() if counts[end] == 1 and _is_name(end)
    }


def _is_name(name: str) -> bool:
    return bool(name.strip(".0123456789"))


def match_names(own: list[str], saved: list[str]) -> list[int]:
    """For each of an optimizer's embeddings, the position of its saved table.

    Names are compared from their ends, since a wrapper such as DDP adds to their start. Those that are
    left go by position.
    """
    matched: dict[int, int] = {}
    left = list(range(len(saved)))
    for depth in range(max(name.count(".") for name in own + saved) + 1, 0, -1):
        theirs = _unique_endings(saved, left, depth)
        unmatched = [position for position in range(len(own)) if position not in matched]
        for ending, position in _unique_endings(own, unmatched, depth).items():
            if ending in theirs:
                matched[position] = theirs[ending]
                left.remove(theirs[ending])
    for position, name in enumerate(own):
        if position in matched:
            continue
        if not left:
            raise InvalidInputError(
                f"the checkpoint has no table for the embedding {name or position!r}"
            )
        matched[position] = left.pop(0)
        other = saved[matched[position]]
        if len(saved) > 1 and _is_name(name) and _is_name(other) and name != other:
            warnings.warn(
                f"the checkpoint has no embedding called {name!r}, which gets {other!r} by its position",
                stacklevel=3,
            )
    return [matched[position] for position in range(len(own))]
