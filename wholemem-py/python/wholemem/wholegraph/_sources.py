"""WholeGraph's ways to describe files."""

from collections.abc import Sequence
from typing import Any

from .. import _native
from .._arguments import as_path
from .._errors import InvalidInputError
from .._table import as_files

FileList = str | Sequence[str]


def files_of(filelist: FileList, file_format: str, dtype: Any, dim: int | None) -> _native.Files:
    """`dim` is 0 for a 1-D table, and None where Parquet is to tell."""
    if file_format not in ("binary", "parquet", "auto"):
        raise InvalidInputError(f"the file format is 'binary', 'parquet' or 'auto', not {file_format!r}")
    return as_files(filelist, dim, dtype, format={"binary": "raw", "parquet": "parquet"}.get(file_format))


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
    found, found_dtype = files_of(filelist, file_format, dtype, dim).describe()
    if not dim and found[1:] == [1]:
        found = found[:1]
    first = as_path(
        filelist if isinstance(filelist, str) or not isinstance(filelist, Sequence) else filelist[0]
    )
    if rows not in (None, found[0]) or (shape is not None and list(shape) != found):
        raise InvalidInputError(
            f"{first} and its fellows hold the shape {found}, but {shape or rows} is expected"
        )
    if same_dtype and str(dtype) != f"torch.{found_dtype}":
        raise InvalidInputError(f"{first} holds {found_dtype}, but {dtype} is expected")
    return found
