"""Communicators, as groups."""

from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from .._errors import InvalidInputError
from .._group import Group
from .._init import init
from ._left_out import MULTI_NODE_NVLINK, NVSHMEM, refusal

_shared: dict[str, "WholeMemoryCommunicator"] = {}


class WholeMemoryCommunicator:
    """Some ranks. `group` is their `wholemem.Group`."""

    def __init__(self, group: Group) -> None:
        self.group = group

    @property
    def distributed_backend(self) -> str:
        return "nccl"

    @distributed_backend.setter
    def distributed_backend(self, value: str) -> None:
        _check_backend(value)

    def get_clique_info(self) -> tuple[int, int, int, int, int, int]:
        """Its place in a multi-node NVLink domain. The first number is 0: it is in none."""
        return 0, -1, -1, 0, -1, 0

    def get_rank(self) -> int:
        return self.group.rank

    def get_size(self) -> int:
        return self.group.size

    def barrier(self) -> None:
        self.group.barrier()

    def support_type_location(self, memory_type: str, memory_location: str) -> bool:
        """Whether these ranks can hold such a table."""
        return self.group._native.supports(memory_type, self._location(memory_location))

    def destroy(self) -> None:
        destroy_communicator(self)

    def _location(self, name: str) -> str:
        if name not in ("cpu", "cuda"):
            raise InvalidInputError(f"the memory location is 'cpu' or 'cuda', not {name!r}")
        return "host" if name == "cpu" or self.group.device == "cpu" else "device"


def _check_backend(name: str) -> None:
    if name == "nvshmem":
        raise refusal("the back end 'nvshmem'", NVSHMEM)
    if name != "nccl":
        raise InvalidInputError(f"the back end is 'nccl', not {name!r}")


def _once(name: str, make: Callable[[], Group]) -> WholeMemoryCommunicator:
    if name not in _shared or not _shared[name].group._is_open():
        _shared[name] = WholeMemoryCommunicator(make())
    return _shared[name]


def _world() -> Group:
    if not dist.is_initialized():
        return init().duplicate()
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    return init(device, group=dist.group.WORLD)


def set_world_info(world_rank: int, world_size: int, local_rank: int, local_size: int) -> None:
    """Does nothing: the ranks find their nodes by themselves."""


def reset_communicators() -> None:
    """Closes the communicators of all ranks, of the node and of the device."""
    while _shared:
        _, communicator = _shared.popitem()
        communicator.destroy()


def get_global_communicator(distributed_backend: str = "nccl") -> WholeMemoryCommunicator:
    """All ranks of torch's default process group."""
    _check_backend(distributed_backend)
    return _once("world", _world)


def get_local_node_communicator() -> WholeMemoryCommunicator:
    """The ranks of this node."""
    world = get_global_communicator().group
    own_node = next(node for node in world.nodes if world.rank in node)
    return _once("node", lambda: world.split(own_node[0]))


def get_local_device_communicator() -> WholeMemoryCommunicator:
    """This rank alone."""
    world = get_global_communicator().group
    return _once("device", lambda: world.split(world.rank))


def get_local_mnnvl_communicator() -> NoReturn:
    raise refusal("get_local_mnnvl_communicator", MULTI_NODE_NVLINK)


def comm_set_distributed_backend(
    wm_comm: WholeMemoryCommunicator, distributed_backend: str
) -> None:
    wm_comm.distributed_backend = distributed_backend


def create_group_communicator(
    group_size: int = -1, comm_stride: int = 1
) -> WholeMemoryCommunicator:
    """Divides all ranks into groups of `group_size`, whose members lie `comm_stride` apart."""
    world = get_global_communicator().group
    with world._entry:
        # This many ranks in a row make `comm_stride` groups.
        span = (world.size if group_size == -1 else group_size) * comm_stride
        if span <= 0 or comm_stride <= 0 or world.size % span:
            raise InvalidInputError(
                f"{world.size} ranks make no groups of {group_size} with stride {comm_stride}"
            )
        first_member = world.rank // span * span + world.rank % comm_stride
    return WholeMemoryCommunicator(world.split(first_member))


def split_communicator(
    comm: WholeMemoryCommunicator, color: int, key: int = 0
) -> WholeMemoryCommunicator | None:
    """The ranks of one `color`, ordered by `key`. None for a negative one."""
    with comm.group._entry:
        # Every rank must take part in the split, so those without a color share color 0.
        own_color = max(color + 1, 0)
    group = comm.group.split(own_color, key)
    return WholeMemoryCommunicator(group) if own_color > 0 else None


def destroy_communicator(wm_comm: WholeMemoryCommunicator | None) -> None:
    if wm_comm is not None:
        wm_comm.group.close()
