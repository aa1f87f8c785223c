"""What a loader learns from a few sampled batches: its window, hot rows and padded sizes."""

import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from ._draws import Drawn, Draws, RandomSeeds, Recipe
from ._layout import sizes_of
from ._padding import Sizes
from ._peers import Peers
from ._readers import NO_BUDGET, TableReader

_DEFAULT_BYTES = 1 << 30
_LARGEST_WINDOW = 8
# The nodes and edges of a window that is chosen here. They take about 40 bytes each.
_MOST_ITEMS = 16 << 20
# A window is chosen to need this much less than its budget, since the next may need more.
_BUDGET_MARGIN = 1.03
_HOTNESS_BATCHES = 64
_PADDING_BATCHES = 16
# A hop's room is its greatest count, this many standard deviations, and a few more.
_PADDING_DEVIATIONS = 3
_LEAST_SPARE = 8
_PROBE_EPOCH = -1


class Windows(NamedTuple):
    size: int
    budgets: dict[Hashable, int]
    """By the key of each reader with slow rows."""


class Probes:
    """Batches from all over an epoch that is never trained on.

    Ranks that need each other make the same calls here, however many batches each has.
    """

    def __init__(self, recipe: Recipe, seeds: RandomSeeds, peers: Peers) -> None:
        self._recipe = recipe
        self._options = recipe.options
        self._peers = peers
        self._draws = Draws(recipe, seeds, _PROBE_EPOCH)
        self._largest_window = self._options.window or self._limit_window()

    def _limit_window(self) -> int:
        items = 1
        for _, sample in self._sample(1, range(1), 1):
            items += sum(map(sum, sizes_of(sample, pools=False).values()))
        own = min(max(_MOST_ITEMS // items, 1), _LARGEST_WINDOW)
        return self._peers.minimum("window", own)

    def _sample(self, count: int, part: range, stride: int) -> list[Drawn]:
        """A `part` of `count` batches, which are drawn as if they came `stride` steps apart."""
        rounds = self._recipe.division.rounds
        # The last batch may be short.
        usual = max(rounds - 1, 1)
        probes = part if rounds else range(0)
        indices = [probe * usual // count for probe in probes]
        return self._draws.sample(indices, [probe * stride for probe in probes])

    def _independent(self, count: int) -> Iterator[Drawn]:
        """`count` batches that share no draws, of which it holds a window at a time."""
        for first in range(0, count, self._largest_window):
            part = range(first, min(first + self._largest_window, count))
            yield from self._sample(count, part, self._options.labor_span)

    def warm_caches(self, readers: Sequence[TableReader]) -> None:
        """Gives each cache that still learns the rows that the most batches have."""
        device = self._recipe.graph.group.device
        learning = [each for each in readers if each.table._native.cache_is_learning()]
        counts = {each.table: torch.zeros(len(each.table), device=device) for each in learning}
        for drawn in self._independent(_HOTNESS_BATCHES):
            subgraph = self._draws.subgraph(drawn, None)
            for reader in learning:
                ids = reader.ids(subgraph)
                if ids is not None:
                    counts[reader.table][ids.real] += 1
        for table, hotness in counts.items():
            table._native.warm_cache(hotness.cpu().numpy())

    def padded_sizes(self) -> Sizes | None:
        pools = self._options.pool_last_hop is not None
        seen = [sizes_of(each.sample, pools) for each in self._independent(_PADDING_BATCHES)]
        if not seen:
            return None
        sizes: Sizes = {}
        for owner in seen[0]:
            by_hop = zip(*(counts[owner] for counts in seen), strict=True)
            sizes[owner] = [_room_for(counts) for counts in by_hop]
        return sizes

    def windows(self, readers: Sequence[TableReader]) -> Windows:
        """The largest window whose rows fit the budget, unless one was given."""
        options = self._options
        size = self._largest_window
        if options.window is not None and options.window_bytes is None:
            return Windows(size, {reader.key: NO_BUDGET for reader in readers})
        if not readers and not self._peers:
            return Windows(size, {})
        budget = _DEFAULT_BYTES if options.window_bytes is None else options.window_bytes
        count = min(size, self._recipe.division.rounds)
        subgraphs = [
            self._draws.subgraph(each, None) for each in self._sample(count, range(count), 1)
        ]
        while True:
            needs: dict[Hashable, int] = {
                each.key: each.bytes_for(subgraphs[:size]) for each in readers
            }
            total = sum(needs.values())
            if total * _BUDGET_MARGIN <= budget or size == 1 or options.window is not None:
                break
            size -= 1
        return Windows(self._peers.minimum("window", size), _shares(budget, needs))


def _shares(budget: int, needs: dict[Hashable, int]) -> dict[Hashable, int]:
    """Divides `budget` by the `needs`. A table that needed nothing here still gets a little."""
    least = sum(needs.values()) // 1000 + 1
    total = sum(needs.values()) + least * len(needs)
    return {key: budget * (need + least) // total for key, need in needs.items()}


def _room_for(counts: Sequence[int]) -> int:
    margin = _PADDING_DEVIATIONS * statistics.stdev(counts)
    return _LEAST_SPARE * (math.ceil((max(counts) + margin) / _LEAST_SPARE) + 1)
