"""Cache policies. Each becomes a learning `Cache`, which for a read-write policy may write back."""

import dataclasses
import struct
from typing import Self

from .._errors import InvalidInputError
from .._group import Group
from .._settings import Cache
from .comm import WholeMemoryCommunicator


class WholeMemoryCachePolicy:
    """How an embedding is cached. `cache` is a `wholemem.Cache` of the ratio as it was given."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        # How many ranks hold that ratio together, or the name of a built-in cache type.
        self._holders: int | str = "local_node"
        self._is_read_write = False

    def _held_by(self, holders: int | str, access_type: str) -> Self:
        self._holders = holders
        self._is_read_write = access_type == "readwrite"
        return self

    def _cache_for(self, group: Group, memory_type: str, can_write_back: bool = False) -> Cache:
        """The cache that takes as much memory in all as WholeGraph's. Collective.

        Our ratio is for each island, and WholeGraph's for each set of holders.
        """
        cache = self.cache
        if self._is_read_write and can_write_back:
            cache = dataclasses.replace(cache, write_back=True)
        if cache.private or cache.ratio is None:
            return cache
        copies = self._copies_in(group)
        islands = group.size if memory_type == "distributed" else group._native.island_count()
        return dataclasses.replace(cache, ratio=min(1.0, cache.ratio * copies / islands))

    def _copies_in(self, group: Group) -> float:
        """How many sets of holders `group` has. Collective."""
        if isinstance(self._holders, str):
            return len(group.nodes) if self._holders == "local_node" else 1
        shares = group._native.all_gather(struct.pack("d", 1 / self._holders))
        return round(sum(struct.unpack("d", share)[0] for share in shares), 9)


def create_wholememory_cache_policy(
    cache_comm: WholeMemoryCommunicator,
    *,
    memory_type: str = "chunked",
    memory_location: str = "cuda",
    access_type: str = "readonly",
    ratio: float = 0.5,
) -> WholeMemoryCachePolicy:
    """A cache in which the ranks of `cache_comm` together can hold `ratio` of the rows."""
    ranks = cache_comm.get_size()
    return WholeMemoryCachePolicy(Cache(ratio, private=ranks == 1))._held_by(ranks, access_type)


def create_builtin_cache_policy(
    builtin_cache_type: str,
    embedding_memory_type: str,
    embedding_memory_location: str,
    access_type: str,
    cache_ratio: float,
    *,
    cache_memory_type: str = "",
    cache_memory_location: str = "",
) -> WholeMemoryCachePolicy | None:
    """A cache of `cache_ratio` of the rows.

    That much is held on each "local_device", on each "local_node", or on "all_devices" together.
    """
    if builtin_cache_type not in ("none", "local_device", "local_node", "all_devices"):
        raise InvalidInputError(
            f"the cache type {builtin_cache_type!r} is none of WholeGraph's four"
        )
    if builtin_cache_type == "none":
        return None
    cache = Cache(cache_ratio, private=builtin_cache_type == "local_device")
    return WholeMemoryCachePolicy(cache)._held_by(builtin_cache_type, access_type)


def destroy_wholememory_cache_policy(cache_policy: WholeMemoryCachePolicy | None) -> None:
    """Does nothing: a policy holds no memory."""
