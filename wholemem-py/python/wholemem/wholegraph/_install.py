"""Standing in for `pylibwholegraph` in the import system."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from .._errors import UnsupportedError
from . import _binding, _helpers
from ._left_out import LEFT_OUT, left_out

_KEPT_MODULES = (
    "comm",
    "common_options",
    "data_loader",
    "distributed_launch",
    "embedding",
    "graph_ops",
    "graph_structure",
    "initialize",
    "tensor",
    "utils",
    "wholegraph_ops",
)


def _register(name: str, module: ModuleType | None = None, **members: Any) -> None:
    """Makes `module`, or else a new one, importable as `name`, and gives it `members`."""
    if module is None:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        module = importlib.util.module_from_spec(spec)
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
    _register("pylibwholegraph", __version__="26.10.00", __git_commit__="")
    _register("pylibwholegraph.torch", ours)
    for name in _KEPT_MODULES:
        module = importlib.import_module(f"{__package__}.{name}")
        _register(f"pylibwholegraph.torch.{name}", module)
    for name, reasons in LEFT_OUT.items():
        stand_ins = {member: left_out(member, reason) for member, reason in reasons.items()}
        path = f"pylibwholegraph.torch.{name}"
        _register(path, sys.modules.get(path), **stand_ins)
    _register(
        "pylibwholegraph.torch.dlpack_utils",
        torch_import_from_dlpack=_helpers.torch_import_from_dlpack,
    )
    _register("pylibwholegraph.binding")
    _register("pylibwholegraph.binding.wholememory_binding", _binding)
    _register("pylibwholegraph.utils")
    _register("pylibwholegraph.utils.imports", _helpers)
    _register("pylibwholegraph.utils.multiprocess", multiprocess_run=_helpers.multiprocess_run)
