"""The public names of pylibwholegraph that have no counterpart here, each with its reason."""

from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import UnsupportedError

_GENERATOR = "it replays WholeGraph's random generator, and wholemem draws with another"
_MODELS = "these are WholeGraph's example models: build yours from PyG's layers"
_NATIVE = "it works on the objects of WholeGraph's C++ library, which wholemem does not use"
_ALLOCATOR = "it lets WholeGraph's C++ library allocate tensors, and wholemem needs no such help"
MULTI_NODE_NVLINK = "wholemem maps memory only inside one machine, not over multi-node NVLink"
NVSHMEM = "wholemem moves rows with NCCL, and has no NVSHMEM back end"
RMM = "wholemem allocates from the driver, not through RMM"

LEFT_OUT: dict[str, dict[str, str]] = {
    "wholegraph_ops": dict.fromkeys(
        (
            "generate_random_positive_int_cpu",
            "generate_exponential_distribution_negative_float_cpu",
        ),
        _GENERATOR,
    ),
    "gnn_model": dict.fromkeys(
        ("HomoGNNModel", "set_framework", "create_gnn_layers", "create_sub_graph", "layer_forward"),
        _MODELS,
    ),
    "wholememory_ops": {
        "wholememory_gather_forward_functor": f"{_NATIVE}: call the tensor's `gather`",
        "wholememory_scatter_functor": f"{_NATIVE}: call the tensor's `scatter`",
    },
    "wholegraph_env": dict.fromkeys(
        (
            "get_stream",
            "TorchEmptyGlobalContext",
            "TorchMemoryContext",
            "ExtContextWrapper",
            "torch_create_memory_context_env_fn",
            "torch_destroy_memory_context_env_fn",
            "torch_malloc_env_fn",
            "torch_free_env_fn",
            "create_current_env_context",
            "get_wholegraph_env_fns",
            "wrap_torch_tensor",
            "get_cpp_extension_src_path",
            "compile_cpp_extension",
        ),
        _ALLOCATOR,
    ),
}
"""By the submodule of `pylibwholegraph.torch` that has them."""


def refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"wholemem.wholegraph leaves out {name}: {reason}")


def left_out(name: str, reason: str) -> Callable[..., NoReturn]:
    """What takes the place of `name`: it can be imported, and says why it cannot be called."""

    def stand_in(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(name, reason)

    return stand_in


def native_name(name: str) -> Callable[..., NoReturn]:
    """Any name of WholeGraph's native module that we do not define."""
    if name.startswith("_"):
        raise AttributeError(name)
    return left_out(name, f"{_NATIVE}: use the functions of pylibwholegraph.torch")
