"""The store and the sampler of `pylibwholegraph.torch`, on wholemem.

`install()` makes existing imports find it.
"""

from typing import Any

from ._install import install
from ._left_out import LEFT_OUT, left_out
from .comm import (
    WholeMemoryCommunicator,
    create_group_communicator,
    destroy_communicator,
    get_global_communicator,
    get_local_device_communicator,
    get_local_mnnvl_communicator,
    get_local_node_communicator,
    set_world_info,
    split_communicator,
)
from .common_options import (
    add_common_graph_options,
    add_common_model_options,
    add_common_sampler_options,
    add_dataloader_options,
    add_node_classfication_options,
    add_training_options,
)
from .data_loader import (
    create_node_classification_datasets,
    get_train_dataloader,
    get_valid_test_dataloader,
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
from .graph_structure import GraphStructure
from .initialize import (
    finalize,
    init,
    init_torch_env,
    init_torch_env_and_create_wm_comm,
    is_rmm_enabled,
    set_rmm_enabled,
)
from .tensor import (
    WholeMemoryTensor,
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)
from .utils import get_part_file_list, get_part_file_name

__all__ = [
    "GraphStructure",
    "WholeMemoryCachePolicy",
    "WholeMemoryCommunicator",
    "WholeMemoryEmbedding",
    "WholeMemoryEmbeddingModule",
    "WholeMemoryOptimizer",
    "WholeMemoryTensor",
    "add_common_graph_options",
    "add_common_model_options",
    "add_common_sampler_options",
    "add_dataloader_options",
    "add_distributed_launch_options",
    "add_node_classfication_options",
    "add_training_options",
    "create_builtin_cache_policy",
    "create_embedding",
    "create_embedding_from_filelist",
    "create_group_communicator",
    "create_node_classification_datasets",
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
    "get_local_mnnvl_communicator",
    "get_local_node_communicator",
    "get_local_rank",
    "get_local_size",
    "get_part_file_list",
    "get_part_file_name",
    "get_rank",
    "get_train_dataloader",
    "get_valid_test_dataloader",
    "get_world_size",
    "init",
    "init_torch_env",
    "init_torch_env_and_create_wm_comm",
    "install",
    "is_rmm_enabled",
    "set_rmm_enabled",
    "set_world_info",
    "split_communicator",
]


def __getattr__(name: str) -> Any:
    for reasons in LEFT_OUT.values():
        if name in reasons:
            return left_out(name, reasons[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
