"""Filling a table from a lazy sequence of row blocks."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _native
from ._arguments import hold_array
from ._dtype import DType
from ._errors import InvalidInputError
from ._libraries import library_of

_BLOCK_BYTES = 16 << 20


def row_blocks(blocks: Any) -> Iterator[Any]:
    """The blocks of a Dask array or data frame, or those that `blocks` yields."""
    if hasattr(blocks, "numblocks"):
        return (blocks.blocks[i] for i in range(blocks.numblocks[0]))
    found = getattr(blocks, "partitions", blocks)
    if not (isinstance(found, Iterable) or hasattr(found, "__getitem__")):
        raise InvalidInputError(
            f"the blocks must be an iterable of arrays, not {type(blocks).__name__}"
        )
    return iter(found)


def array_blocks(data: Any) -> tuple[Iterator[Any], tuple[int, ...]]:
    """The blocks of one array, and its shape. Where it must be copied to be read, one block is at a time."""
    library = library_of(data)
    array = data if isinstance(data, np.ndarray) else library.convert(data)
    shape = tuple(array.shape) if hasattr(array, "shape") else library.hold(array).shape
    if library.needs_wait or not shape or 0 in shape or library.is_compact(array):
        return iter([array]), shape
    step = max(1, _BLOCK_BYTES // (8 * math.prod(shape[1:])))
    return (array[first : first + step] for first in range(0, shape[0], step)), shape


def peek_dtype(blocks: Iterator[Any]) -> tuple[DType | None, Iterator[Any]]:
    """The dtype of the first block that has rows, and all of the blocks again."""
    seen: collections.deque[Any] = collections.deque()
    dtype = None
    for block in blocks:
        if hasattr(block, "compute") and not hasattr(block, "numblocks"):
            block = block.compute()
        seen.append(block)
        library = library_of(block)
        array = library.convert(np.empty(1, block.dtype) if hasattr(block, "compute") else block)
        dtype = library.dtype(array)
        if 0 not in array.shape:
            break

    def again() -> Iterator[Any]:
        while seen:
            yield seen.popleft()
        yield from blocks

    return dtype, again()


def floats_first(blocks: Sequence[Any]) -> Iterator[Any]:
    """The arrays of a list, for `peek_dtype`: one block of floats makes a table of floats."""
    return iter(sorted(blocks, key=lambda block: "float" not in str(peek_dtype(iter([block]))[0])))


def write_blocks(
    edit: _native.Edit,
    blocks: Iterator[Any],
    shape: tuple[int, ...],
    owns: Callable[[int, int], bool],
) -> None:
    """Writes this rank's rows. `owns` says whether it has any from one id to below another."""
    first = number = 0
    for block in blocks:
        lazy = hasattr(block, "compute")
        sizes = getattr(block, "shape", None)
        rows = (
            sizes[0] if isinstance(sizes, tuple) and sizes and isinstance(sizes[0], int) else None
        )
        if not lazy or rows is None or owns(first, first + rows):
            rows = _write(edit, block.compute() if lazy else block, number, first, shape)
        first, number = first + rows, number + 1
        # The loop would hold it while the next one is made.
        del block
    if first != shape[0]:
        raise InvalidInputError(
            f"the blocks hold {first} rows, but the shape {shape} needs {shape[0]}"
        )


def _write(edit: _native.Edit, block: Any, number: int, first: int, shape: tuple[int, ...]) -> int:
    held = hold_array(block)
    if held.shape[:1] == (0,):
        return 0
    if len(held.shape) != len(shape) or held.shape[1:] != shape[1:]:
        raise InvalidInputError(
            f"block {number} has shape {tuple(held.shape)}, which does not fit {shape}"
        )
    if first + held.shape[0] > shape[0]:
        raise InvalidInputError(f"with block {number}, the blocks hold more than {shape[0]} rows")
    edit.write(first, held.raw, False)
    return held.shape[0]
