"""The names of part files, and WholeGraph's words as its enumerations."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import InvalidInputError
from ._binding import WholeMemoryAccessType as _Access
from ._binding import WholeMemoryDataType as WholeMemoryDataType
from ._binding import WholeMemoryDistributedBackend as _Backend
from ._binding import WholeMemoryLogLevel as _Level
from ._binding import WholeMemoryMemoryLocation as _Location
from ._binding import WholeMemoryMemoryType as _Type
from ._binding import WholeMemoryOptimizerType as _Optimizer

_DTYPES = {
    torch.float32: WholeMemoryDataType.DtFloat,
    torch.float16: WholeMemoryDataType.DtHalf,
    torch.float64: WholeMemoryDataType.DtDouble,
    torch.bfloat16: WholeMemoryDataType.DtBF16,
    torch.int32: WholeMemoryDataType.DtInt,
    torch.int64: WholeMemoryDataType.DtInt64,
    torch.int16: WholeMemoryDataType.DtInt16,
    torch.int8: WholeMemoryDataType.DtInt8,
}
_TYPES = {
    "continuous": _Type.MtContinuous,
    "chunked": _Type.MtChunked,
    "distributed": _Type.MtDistributed,
    "hierarchy": _Type.MtHierarchy,
}
_LEVELS = {
    "error": _Level.LevError,
    "warn": _Level.LevWarn,
    "info": _Level.LevInfo,
    "debug": _Level.LevDebug,
    "trace": _Level.LevTrace,
}
_LOCATIONS = {"cuda": _Location.MlDevice, "cpu": _Location.MlHost}
_ACCESSES = {
    "readonly": _Access.AtReadOnly,
    "ro": _Access.AtReadOnly,
    "readwrite": _Access.AtReadWrite,
    "rw": _Access.AtReadWrite,
}
_OPTIMIZERS = {
    "sgd": _Optimizer.OptSgd,
    "adam": _Optimizer.OptLazyAdam,
    "adagrad": _Optimizer.OptAdaGrad,
    "rmsprop": _Optimizer.OptRmsProp,
}
_BACKENDS = {"nccl": _Backend.DbNCCL, "nvshmem": _Backend.DbNVSHMEM}


def _look_up(known: Mapping[Any, Any], key: Any, what: str) -> Any:
    if key not in known:
        raise InvalidInputError(f"the {what} {key!r} is none of {', '.join(map(repr, known))}")
    return known[key]


def _inverse(known: Mapping[Any, Any]) -> dict[Any, Any]:
    return {value: key for key, value in known.items()}


def torch_dtype_to_wholememory_dtype(torch_dtype: torch.dtype) -> Any:
    return _look_up(_DTYPES, torch_dtype, "dtype")


def wholememory_dtype_to_torch_dtype(wm_dtype: Any) -> Any:
    return _look_up(_inverse(_DTYPES), wm_dtype, "dtype")


def str_to_wmb_wholememory_memory_type(str_wmb_type: str) -> Any:
    return _look_up(_TYPES, str_wmb_type, "memory type")


def str_to_wmb_wholememory_log_level(str_log_level: str) -> Any:
    return _look_up(_LEVELS, str_log_level, "log level")


def str_to_wmb_wholememory_location(str_wmb_location: str) -> Any:
    return _look_up(_LOCATIONS, str_wmb_location, "memory location")


def str_to_wmb_wholememory_access_type(str_wmb_access: str) -> Any:
    return _look_up(_ACCESSES, str_wmb_access, "access type")


def str_to_wmb_wholememory_optimizer_type(str_wmb_optimizer: str) -> Any:
    return _look_up(_OPTIMIZERS, str_wmb_optimizer, "optimizer")


def str_to_wmb_wholememory_distributed_backend_type(str_wmb_distributed_backend: str) -> Any:
    return _look_up(_BACKENDS, str_wmb_distributed_backend, "back end")


def wholememory_distributed_backend_type_to_str(distributed_backend: Any) -> Any:
    return _look_up(_inverse(_BACKENDS), distributed_backend, "back end")


def get_file_size(filename: str) -> int:
    """In bytes."""
    if not (os.path.isfile(filename) and os.access(filename, os.R_OK)):
        raise InvalidInputError(f"{filename} is no file that can be read")
    return os.path.getsize(filename)


def get_part_file_name(prefix: str, part_id: int, part_count: int) -> str:
    """The file of rank `part_id` among `part_count`."""
    return f"{os.fspath(prefix)}_part_{part_id}_of_{part_count}"


def get_part_file_list(prefix: str, part_count: int) -> list[str]:
    """The files of all ranks, in order."""
    return [get_part_file_name(prefix, part, part_count) for part in range(part_count)]
