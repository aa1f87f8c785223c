"""Where the rows of a saved table go, in one that has grown or has its sections in a new order."""

from typing import NamedTuple

from .. import _native
from .._errors import InvalidInputError

Sections = dict[str, range]
SavedSections = dict[str, list[int]]
"""The first id of each section, and the id after its last."""


class Move(NamedTuple):
    """`rows` rows that were saved from the id `saved` on, and load from the id `target` on."""

    saved: int
    target: int
    rows: int


class Listed(NamedTuple):
    """A table of a native checkpoint. An optimizer stands for its table and its states."""

    name: str
    source: _native.Table | _native.Optimizer
    moves: list[Move] | None = None
    """None to load every row in its place, and into the saved shape only."""


def saved_sections(sections: Sections | None) -> SavedSections | None:
    if sections is None:
        return None
    return {name: [ids.start, ids.stop] for name, ids in sections.items()}


def section_moves(
    what: str, saved: SavedSections | None, own: Sections | None, may_grow: bool
) -> list[Move] | None:
    """A move for each section, by its name, or None if neither side has sections."""
    if saved is None and own is None:
        return None
    if saved is None or own is None or saved.keys() != own.keys():
        raise InvalidInputError(
            f"{what} holds {_describe(own)}, but was saved with {_describe(saved)}"
        )
    moves = []
    for name, (start, stop) in saved.items():
        rows = stop - start
        check_rows(f"the table {name!r} of {what}", rows, len(own[name]), may_grow)
        moves.append(Move(start, own[name].start, rows))
    return moves


def _describe(sections: Sections | SavedSections | None) -> str:
    return "one table without a name" if sections is None else f"the tables {sorted(sections)}"


def check_rows(what: str, saved: int, own: int, may_grow: bool) -> None:
    sizes = f"{what} has {own} rows, but was saved with {saved}"
    if own < saved:
        raise InvalidInputError(f"{sizes}: a table cannot shrink")
    if own > saved and not may_grow:
        raise InvalidInputError(f"{sizes}: only `wholemem.torch.load` lets a table grow")
