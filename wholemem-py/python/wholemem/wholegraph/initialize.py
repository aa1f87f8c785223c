"""Start and end. wholemem needs neither, so these only set up torch."""

import os

import torch
import torch.distributed as dist

from . import comm
from ._binding import is_rmm_enabled as is_rmm_enabled
from ._binding import set_rmm_enabled as set_rmm_enabled


def init(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """Does nothing: the first communicator forms the group."""


def init_torch_env(
    world_rank: int, world_size: int, local_rank: int, local_size: int, wm_log_level: str = "info"
) -> None:
    """Picks this rank's GPU, and starts torch's default process group."""
    os.environ.update(RANK=str(world_rank), WORLD_SIZE=str(world_size))
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12335")
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    if not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")


def init_torch_env_and_create_wm_comm(
    world_rank: int,
    world_size: int,
    local_rank: int,
    local_size: int,
    distributed_backend_type: str = "nccl",
    wm_log_level: str = "info",
) -> tuple[comm.WholeMemoryCommunicator, comm.WholeMemoryCommunicator]:
    """As `init_torch_env`. Returns the communicators of all ranks and of the node."""
    init_torch_env(world_rank, world_size, local_rank, local_size)
    return comm.get_global_communicator(
        distributed_backend_type
    ), comm.get_local_node_communicator()


def finalize() -> None:
    """Closes the shared communicators and torch's default process group."""
    comm.reset_communicators()
    if dist.is_initialized():
        dist.destroy_process_group()
