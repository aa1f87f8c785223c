"""WholeGraph's ways to describe files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _native
from .._arguments import as_path
from .._dtype import as_dtype
from .._errors import InvalidInputError
from .._files import as_files

FileList = str | Sequence[str]

_FORMATS = {
    "binary": "raw",
    "bin": "raw",
    "raw": "raw",
    "parquet": "parquet",
    "pq": "parquet",
    "auto": None,
}


class Expected(NamedTuple):
    """What the caller expects files to hold. None stands for anything."""

    rows: int | None
    shape: Sequence[int] | None
    same_dtype: bool


def files_of(filelist: FileList, file_format: str, dim: int | None) -> _native.Files:
    """`dim` is 0 for a 1-D table, and None where Parquet is to tell."""
    if str(file_format).lower() not in _FORMATS:
        raise InvalidInputError(
            f"the file format is 'binary', 'parquet' or 'auto', not {file_format!r}"
        )
    format = _FORMATS[file_format.lower()]
    if format == "raw" and _is_text(_first(filelist)):
        raise InvalidInputError(f"{_first(filelist)} is text, not binary: pass file_format='auto'")
    return as_files(filelist, dim=dim, format=format)


def _is_text(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def _first(filelist: FileList) -> str:
    if isinstance(filelist, list | tuple) and filelist:
        return as_path(filelist[0])
    return as_path(filelist)


def shape_of(
    filelist: FileList, file_format: str, dtype: Any, dim: int | None, expected: Expected
) -> list[int]:
    """The shape that the files hold, which must be as `expected`."""
    if dim is None and expected.shape is not None:
        dim = expected.shape[1] if len(expected.shape) > 1 else 0
    files = files_of(filelist, file_format, dim)
    shape, found_dtype = files.describe(as_dtype(dtype).code)
    if not dim and shape[1:] == [1]:
        shape = shape[:1]
    first = _first(filelist)
    rows_differ = expected.rows is not None and expected.rows != shape[0]
    shapes_differ = expected.shape is not None and list(expected.shape) != shape
    if rows_differ or shapes_differ:
        raise InvalidInputError(
            f"the files starting at {first} have the shape {shape}, "
            f"but {expected.shape or expected.rows} is expected"
        )
    if expected.same_dtype and str(dtype) != f"torch.{found_dtype}":
        raise InvalidInputError(f"{first} holds {found_dtype}, but {dtype} is expected")
    return shape
