"""Standing in for `pylibwholegraph` in the import system."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from .._errors import UnsupportedError

_KEPT_MODULES = ("comm", "distributed_launch", "embedding", "initialize", "tensor", "utils")
_LEFT_OUT_MODULES = (
    "common_options",
    "data_loader",
    "gnn_model",
    "graph_ops",
    "graph_structure",
    "wholegraph_env",
    "wholegraph_ops",
    "wholememory_ops",
)
LEFT_OUT = (
    "GraphStructure",
    "HomoGNNModel",
    "add_common_graph_options",
    "add_common_model_options",
    "add_common_sampler_options",
    "add_dataloader_options",
    "add_node_classfication_options",
    "add_training_options",
    "compile_cpp_extension",
    "create_gnn_layers",
    "create_node_classification_datasets",
    "create_sub_graph",
    "get_local_mnnvl_communicator",
    "get_train_dataloader",
    "get_valid_test_dataloader",
    "is_rmm_enabled",
    "set_framework",
    "set_rmm_enabled",
)


def left_out(name: str) -> Callable[..., NoReturn]:
    """What takes the place of `name`: it can be imported, and says why it cannot be called."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"wholemem.wholegraph leaves out {name}: it has WholeGraph's store, but not its graph sampling, "
            "models, allocators, NVSHMEM or multi-node NVLink"
        )

    return refuse


def _register(name: str, module: ModuleType | None = None, **members: Any) -> None:
    module = module or importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None, is_package=True)
    )
    vars(module).update(members)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        vars(sys.modules[parent]).setdefault(child, module)


def install() -> None:
    """Makes `import pylibwholegraph.torch` and its submodules resolve to this module."""
    ours = sys.modules[__package__]
    if sys.modules.get("pylibwholegraph.torch") is ours:
        return
    if "pylibwholegraph" in sys.modules:
        raise UnsupportedError("pylibwholegraph is already imported: call install() before that")
    _register("pylibwholegraph", __version__="26.10.00")
    _register("pylibwholegraph.torch", ours)
    for name in _KEPT_MODULES:
        _register(f"pylibwholegraph.torch.{name}", sys.modules[f"{__package__}.{name}"])
    for name in _LEFT_OUT_MODULES:
        _register(f"pylibwholegraph.torch.{name}", __getattr__=left_out)
    # GraphStorm starts the native library by itself. Ours needs no start.
    _register("pylibwholegraph.binding")
    _register("pylibwholegraph.binding.wholememory_binding", __getattr__=left_out, init=lambda *flags: None)
