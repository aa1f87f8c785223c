"""What all constructors of a table take."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np

from . import _native
from ._arguments import natural
from ._dtype import as_dtype
from ._errors import InvalidInputError
from ._group import Group
from ._init import init
from ._libraries import library_of


@dataclass(frozen=True, eq=False)
class Cache:
    """Replicas of hot rows, in the reader's fastest memory.

    Args:
        ratio: The share of all rows that an island holds: 0.1 by default.
        hotness: One number for each row, such as its node's degree. Without it the cache learns.
        bytes: The size per island, in place of `ratio`.
        private: Whether each rank holds that much by itself, and not a share of it.
        write_back: For a table in host memory that is trained. Each rank keeps its own hot rows on
            its GPU, with their optimizer states, and steps change them there.
    """

    ratio: float | None = None
    hotness: Any = field(default=None, repr=False)
    _: KW_ONLY
    bytes: int | None = None
    private: bool = False
    write_back: bool = False

    def __post_init__(self) -> None:
        if self.ratio is not None and self.bytes is not None:
            raise InvalidInputError("give a cache either a ratio or bytes")
        if self.ratio is not None and not 0 <= self.ratio <= 1:
            raise InvalidInputError(f"a cache's ratio is from 0 to 1, not {self.ratio}")
        if self.bytes is not None:
            natural(self.bytes, "a cache's bytes")


@dataclass(frozen=True)
class RoundRobin:
    """The partition in which id i belongs to rank (i // block) % ranks."""

    block: int


Partition = Sequence[int] | RoundRobin | None


class Settings(TypedDict, total=False):
    """The keyword arguments of every constructor, which `Table` explains."""

    dtype: Any
    encoding: str | None
    layout: str
    location: str | None
    partition: Partition
    cache: Cache | None
    wire: Any
    group: Group | None


def group_of(settings: Settings) -> Group:
    group = settings.get("group")
    if group is not None and not isinstance(group, Group):
        raise InvalidInputError(
            "`group` must come from wholemem.init, which takes a process group too"
        )
    return init() if group is None else group


class _CacheSettings(NamedTuple):
    ratio: float
    bytes: int | None
    hotness: Any
    private: bool
    write_back: bool


def _cache_settings(cache: Any) -> _CacheSettings | None:
    if cache is None:
        return None
    if not isinstance(cache, Cache):
        raise InvalidInputError(f"`cache` must be a wholemem.Cache, not {cache!r}")
    ratio = 0.1 if cache.ratio is None else cache.ratio
    hotness = cache.hotness
    if hotness is not None:
        hotness = library_of(hotness).to_numpy(hotness)
        hotness = np.ascontiguousarray(hotness, np.float32).reshape(-1)
    return _CacheSettings(ratio, cache.bytes, hotness, bool(cache.private), bool(cache.write_back))


def lists_counts(partition: Any) -> bool:
    """Whether `partition` gives each rank's number of rows."""
    return np.iterable(partition) and not isinstance(partition, str)


def _dtype_code(dtype: Any) -> int | None:
    return None if dtype is None else as_dtype(dtype).code


def plan(group: Group, settings: Settings) -> _native.Plan:
    """Checks `settings` as far as one rank can."""
    unknown = settings.keys() - Settings.__annotations__.keys()
    if unknown:
        raise InvalidInputError(f"a table has no setting {min(unknown)!r}")
    partition: Any = settings.get("partition")
    counts = None
    block = None
    if isinstance(partition, RoundRobin):
        block = natural(partition.block, "a round-robin block")
    elif lists_counts(partition):
        counts = [natural(count, "a partition's count") for count in partition]
    elif partition not in (None, "even"):
        raise InvalidInputError(
            f"a partition is None, each rank's count or a RoundRobin, not {partition!r}"
        )
    encoding = settings.get("encoding")
    location = settings.get("location")
    checked = {
        "dtype": _dtype_code(settings.get("dtype")),
        "encoding": None if encoding is None else str(encoding),
        "layout": str(settings.get("layout") or "auto"),
        "location": None if location is None else str(location),
        "counts": counts,
        "block": block,
        "even": isinstance(partition, str),
        "cache": _cache_settings(settings.get("cache")),
        "wire": _dtype_code(settings.get("wire")),
    }
    return _native.Plan(group._native, checked)
