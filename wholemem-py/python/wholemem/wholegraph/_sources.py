"""WholeGraph's ways to describe files."""

from collections.abc import Sequence
from typing import Any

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


def files_of(filelist: FileList, file_format: str, dim: int | None) -> _native.Files:
    """`dim` is 0 for a 1-D table, and None where Parquet is to tell."""
    if str(file_format).lower() not in _FORMATS:
        raise InvalidInputError(
            f"the file format is 'binary', 'parquet' or 'auto', not {file_format!r}"
        )
    format = _FORMATS[file_format.lower()]
    if format == "raw" and _first(filelist).lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        raise InvalidInputError(f"{_first(filelist)} is text, not binary: pass file_format='auto'")
    return as_files(filelist, dim=dim, format=format)


def _first(filelist: FileList) -> str:
    return as_path(filelist[0] if isinstance(filelist, list | tuple) and filelist else filelist)


def shape_of(
    filelist: FileList,
    file_format: str,
    dtype: Any,
    dim: int | None,
    expected: tuple[int | None, Sequence[int] | None, bool],
) -> list[int]:
    """The shape that the files hold. `expected` is the rows, the shape, and whether the dtype must match."""
    rows, shape, same_dtype = expected
    if dim is None and shape is not None:
        dim = shape[1] if len(shape) > 1 else 0
    found, found_dtype = files_of(filelist, file_format, dim).describe(as_dtype(dtype).code)
    if not dim and found[1:] == [1]:
        found = found[:1]
    first = _first(filelist)
    if rows not in (None, found[0]) or (shape is not None and list(shape) != found):
        raise InvalidInputError(
            f"the files starting at {first} have the shape {found}, but {shape or rows} is expected"
        )
    if same_dtype and str(dtype) != f"torch.{found_dtype}":
        raise InvalidInputError(f"{first} holds {found_dtype}, but {dtype} is expected")
    return found
