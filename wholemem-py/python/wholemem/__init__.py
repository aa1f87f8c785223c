"""A multi-GPU distributed embedding store: tables too big for one GPU, read and written by id.

`wholemem.torch` has trainable embeddings, `wholemem.pyg` loaders and stores, and
`wholemem.wholegraph` stands in for `pylibwholegraph.torch`.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._errors import (
    BusyError,
    DeadlineError,
    DeviceError,
    Error,
    FileError,
    InvalidInputError,
    MismatchError,
    OutOfMemoryError,
    OutOfRangeError,
    PeerLostError,
    PoisonedError,
    UnsupportedError,
)
from ._gather_many import gather_many
from ._graph import Graph
from ._group import Group
from ._init import init
from ._native import VERSION as __version__  # noqa: F401
from ._prefetch import Prefetch
from ._sample import Sample
from ._settings import Cache, RoundRobin
from ._table import Table

if TYPE_CHECKING:
    from . import pyg as pyg
    from . import torch as torch

__all__ = [
    "BusyError",
    "Cache",
    "DeadlineError",
    "DeviceError",
    "Error",
    "FileError",
    "Graph",
    "Group",
    "InvalidInputError",
    "MismatchError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PeerLostError",
    "PoisonedError",
    "Prefetch",
    "RoundRobin",
    "Sample",
    "Table",
    "UnsupportedError",
    "gather_many",
    "init",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the modules that need torch when they are first used."""
    if name in ("torch", "pyg", "wholegraph"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
