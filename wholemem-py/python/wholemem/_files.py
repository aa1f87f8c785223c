"""How a caller describes files."""

import os
from typing import Any

import numpy as np

from . import _native
from ._arguments import as_path, natural
from ._dtype import as_dtype
from ._errors import InvalidInputError

_FORMATS = ("raw", "npy", "npz", "safetensors", "parquet", "pq", "csv", "tsv", "csv.gz", "tsv.gz")


def as_files(
    paths: Any,
    *,
    dim: Any = None,
    raw_dtype: Any = None,
    columns: Any = None,
    format: Any = None,
    header: Any = None,
) -> _native.Files:
    """The arguments are those of `Table.from_files`."""
    if format is not None and str(format).lower().lstrip(".") not in _FORMATS:
        raise InvalidInputError(f"the format {format!r} is none of {', '.join(_FORMATS)}")
    if not isinstance(header, bool | np.bool_ | None):
        raise InvalidInputError(f"`header` is True or False, not {header!r}")
    reading = {
        "row": _row_shape(dim),
        "raw_dtype": None if raw_dtype is None else as_dtype(raw_dtype).code,
        "names": _column_names(columns),
        "format": None if format is None else str(format).lstrip("."),
        "header": None if header is None else bool(header),
    }
    return _native.Files(_path_list(paths), reading)


def _path_list(paths: Any) -> list[str]:
    if isinstance(paths, set | frozenset):
        raise InvalidInputError("a set of paths has no order: give a list")
    if isinstance(paths, str | bytes | os.PathLike) or not np.iterable(paths):
        return [as_path(paths)]
    return [as_path(path) for path in paths]


def _row_shape(dim: Any) -> list[int] | None:
    if dim is None:
        return None
    return [natural(dim, "dim")] if dim else []


def _column_names(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str | int):
        return [str(columns)]
    return [str(column) for column in columns]
