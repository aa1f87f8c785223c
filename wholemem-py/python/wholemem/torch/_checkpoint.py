"""Which saved table belongs to which embedding."""

import collections
import json
import warnings
from collections.abc import Iterable
from typing import Any

from .._errors import InvalidInputError


def table_name(position: int) -> str:
    """What the embedding at `position` of an optimizer is called in its checkpoint."""
    return f"table{position or ''}"


def _unique_endings(names: list[str], positions: Iterable[int], depth: int) -> dict[str, int]:
    """The position of each name, by its last `depth` parts, if no other name ends in those."""
    endings = {position: ".".join(names[position].split(".")[-depth:]) for position in positions}
    counts = collections.Counter(endings.values())
    unique = {}
    for position, ending in endings.items():
        if counts[ending] == 1 and _is_name(ending):
            unique[ending] = position
    return unique


def _is_name(name: str) -> bool:
    """Bare numbers are positions in a container, not names."""
    return bool(name.strip(".0123456789"))


def _match_by_endings(own: list[str], saved: list[str]) -> dict[int, int]:
    """Positions in `saved` by positions in `own`. The longest endings are matched first."""
    matched: dict[int, int] = {}
    most_parts = max(name.count(".") for name in own + saved) + 1
    for depth in range(most_parts, 0, -1):
        own_left = [position for position in range(len(own)) if position not in matched]
        saved_endings = _unique_endings(saved, _saved_left(saved, matched), depth)
        for ending, position in _unique_endings(own, own_left, depth).items():
            if ending in saved_endings:
                matched[position] = saved_endings[ending]
    return matched


def _saved_left(saved: list[str], matched: dict[int, int]) -> list[int]:
    taken = set(matched.values())
    return [position for position in range(len(saved)) if position not in taken]


def match_names(own: list[str], saved: list[str]) -> list[int]:
    """For each of an optimizer's embeddings, the position of its saved table.

    Names are compared from their ends, since a wrapper such as DDP adds to their start. Those that
    are left go by position.
    """
    matched = _match_by_endings(own, saved)
    left = _saved_left(saved, matched)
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
                f"the checkpoint has no embedding called {name!r}, "
                f"which gets {other!r} by its position",
                stacklevel=3,
            )
    return [matched[position] for position in range(len(own))]


def parse_note(text: str) -> dict[str, Any]:
    """What `Optimizer.save` has noted. A Rust program's note may be any text."""
    try:
        note = json.loads(text)
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}
