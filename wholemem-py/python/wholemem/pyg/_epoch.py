"""The iterator over one epoch.

Ranks that need each other make the same collective calls at the same step of it, whatever batches
they have left. So a rank still samples and fetches a window after its last, with no seeds.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from .._errors import MismatchError
from ._batches import Assembler
from ._calibration import Windows
from ._draws import Draws
from ._layout import Subgraph
from ._overlap import Overlap
from ._padding import Sizes
from ._peers import Peers
from ._readers import NO_BUDGET, TableReader

JOIN_ADVICE = (
    "This loader needs other ranks. If they take different numbers of batches, or one iterates "
    "alone, do so inside `group.join()`."
)


@dataclasses.dataclass
class Position:
    """How far a loader has come."""

    epoch: int = 0
    batch: int = 0
    is_begun: bool = False
    """Whether an iterator has this position, so that the next one starts a new epoch."""


@dataclasses.dataclass
class Parts:
    """What an epoch works with."""

    draws: Draws
    assembler: Assembler
    readers: Sequence[TableReader]
    windows: Windows
    sizes: Sizes | None
    peers: Peers
    overlap: Overlap
    give_back: Callable[[], None]
    """Lets a later epoch use the readers' memory."""


class Epoch:
    def __init__(self, parts: Parts, position: Position, length: int) -> None:
        self._parts: Parts | None = parts
        self._position = position
        self._length = length
        self._first = position.batch
        self._failure: BaseException | None = None
        self._subgraphs: collections.deque[Subgraph] = collections.deque()
        self._next_window = position.batch
        self._begin_window(parts)
        self._push_window(parts)

    def _begin_window(self, parts: Parts) -> None:
        first = self._next_window
        self._next_window += parts.windows.size
        indices = range(first, min(self._next_window, self._length))
        self._sampled = parts.overlap.begin(functools.partial(_sample, parts, indices))

    def _push_window(self, parts: Parts) -> None:
        with parts.overlap.ahead():
            with parts.peers.push_entry:
                subgraphs = self._sampled()
            self._subgraphs.extend(subgraphs)
            for reader in parts.readers:
                budget = parts.windows.budgets.get(reader.key, NO_BUDGET)
                reader.push(subgraphs, parts.windows.size, budget)
            parts.overlap.note_window(subgraphs)
        self._begin_window(parts)

    def _take(self, parts: Parts) -> tuple[Any, bool]:
        size = parts.windows.size
        # Rows from peers take a whole window to come. Others take one batch.
        turn = 0 if parts.peers else size - 1
        if (self._position.batch - self._first) % size == turn:
            self._push_window(parts)
        subgraph = self._subgraphs.popleft()
        parts.overlap.hand_over(subgraph)
        return parts.assembler.assemble(subgraph), subgraph.padded

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length - self._first

    def __next__(self) -> Any:
        if self._failure is not None:
            raise self._failure
        parts = self._parts
        if parts is None:
            raise StopIteration
        if self._position.batch >= self._length:
            self._close()
            raise StopIteration
        try:
            batch, padded = self._take(parts)
        except BaseException as error:
            if isinstance(error, MismatchError):
                error.add_note(JOIN_ADVICE)
            self._failure = error
            self._close()
            raise
        self._position.batch += 1
        return parts.assembler.transform(batch, padded)

    def _close(self) -> None:
        parts = self._parts
        if parts is None:
            return
        self._parts = None
        # `zip` drops an iterator after its last batch, without asking for another.
        if self._position.batch >= self._length:
            self._position.epoch += 1
            self._position.batch = 0
            self._position.is_begun = False
        for reader in parts.readers:
            reader.lookahead.clear()
        self._subgraphs.clear()
        self._sampled = list
        parts.give_back()

    def __del__(self) -> None:
        self._close()


def _sample(parts: Parts, indices: range) -> list[Subgraph]:
    drawn = parts.draws.sample(indices, indices)
    return [parts.draws.subgraph(each, parts.sizes) for each in drawn]
