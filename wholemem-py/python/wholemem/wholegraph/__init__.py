"""The store API of `pylibwholegraph.torch`, on wholemem. `install()` makes existing imports find it."""

from typing import Any

from ._install import LEFT_OUT, install, left_out
from .comm import (
    WholeMemoryCommunicator,
    create_group_communicator,
    destroy_communicator,
    get_global_communicator,
    get_local_device_communicator,
    get_local_node_communicator,
    set_world_info,
    split_communicator,
)
from .distributed_launch import (
    add_distributed_launch_options,
    distributed_launch,
    get_local_rank,
    get_local_size,
    get_rank,
    get_world_size,
)
from .embedding import (
    WholeMemoryCachePolicy,
    WholeMemoryEmbedding,
    WholeMemoryEmbeddingModule,
    WholeMemoryOptimizer,
    create_builtin_cache_policy,
    create_embedding,
    create_embedding_from_filelist,
    create_wholememory_cache_policy,
    create_wholememory_optimizer,
    destroy_embedding,
    destroy_wholememory_cache_policy,
    destroy_wholememory_optimizer,
)
from .initialize import finalize, init, init_torch_env, init_torch_env_and_create_wm_comm
from .tensor import (
    WholeMemoryTensor,
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)
from .utils import get_part_file_list, get_part_file_name

__all__ = [
    "WholeMemoryCachePolicy",
    "WholeMemoryCommunicator",
    "WholeMemoryEmbedding",
    "WholeMemoryEmbeddingModule",
    "WholeMemoryOptimizer",
    "WholeMemoryTensor",
    "add_distributed_launch_options",
    "create_builtin_cache_policy",
    "create_embedding",
    "create_embedding_from_filelist",
    "create_group_communicator",
    "create_wholememory_cache_policy",
    "create_wholememory_optimizer",
    "create_wholememory_tensor",
    "create_wholememory_tensor_from_filelist",
    "destroy_communicator",
    "destroy_embedding",
    "destroy_wholememory_cache_policy",
    "destroy_wholememory_optimizer",
    "destroy_wholememory_tensor",
    "distributed_launch",
    "finalize",
    "get_global_communicator",
    "get_local_device_communicator",
    "get_local_node_communicator",
    "get_local_rank",
    "get_local_size",
    "get_part_file_list",
    "get_part_file_name",
    "get_rank",
    "get_world_size",
    "init",
    "init_torch_env",
    "init_torch_env_and_create_wm_comm",
    "install",
    "set_world_info",
    "split_communicator",
]


def __getattr__(name: str) -> Any:
    if name in LEFT_OUT:
        return left_out(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
