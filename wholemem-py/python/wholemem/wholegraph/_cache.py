"""Cache policies. Each becomes a learning `Cache` in the reader's fastest memory."""

from .._errors import InvalidInputError
from .._settings import Cache
from .comm import WholeMemoryCommunicator


class WholeMemoryCachePolicy:
    """How an embedding is cached. `cache` is the `wholemem.Cache`."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache


def create_wholememory_cache_policy(
    cache_comm: WholeMemoryCommunicator,
    *,
    memory_type: str = "chunked",
    memory_location: str = "cuda",
    access_type: str = "readonly",
    ratio: float = 0.5,
) -> WholeMemoryCachePolicy:
    """A cache of `ratio` of the rows: on each rank if `cache_comm` has only one, and else on each node."""
    return WholeMemoryCachePolicy(Cache(ratio, private=cache_comm.get_size() == 1))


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
    """A cache on each rank for "local_device", on each node for "local_node" and "all_devices", or "none"."""
    if builtin_cache_type not in ("none", "local_device", "local_node", "all_devices"):
        raise InvalidInputError(f"the cache type {builtin_cache_type!r} is none of WholeGraph's four")
    if builtin_cache_type == "none":
        return None
    return WholeMemoryCachePolicy(Cache(cache_ratio, private=builtin_cache_type == "local_device"))


def destroy_wholememory_cache_policy(cache_policy: WholeMemoryCachePolicy | None) -> None:
    """Does nothing: a policy holds no memory."""
