"""Filling a table from a lazy sequence of row blocks."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._arguments import hold_array
from ._dtype import DType
from ._errors import InvalidInputError
from ._libraries import library_of

_BLOCK_BYTES = 16 << 20


class ArrayBlocks(NamedTuple):
    blocks: Iterator[Any]
    shape: tuple[int, ...]
    """That of the whole array."""


class TypedBlocks(NamedTuple):
    blocks: Iterator[Any]
    dtype: DType | None
    """None if there is no block."""


def is_dask_array(data: Any) -> bool:
    return hasattr(data, "numblocks")


def _is_lazy(block: Any) -> bool:
    return hasattr(block, "compute")


def row_blocks(blocks: Any) -> Iterator[Any]:
    """The blocks of a Dask array or data frame, or those that `blocks` yields."""
    if is_dask_array(blocks):
        return (blocks.blocks[i] for i in range(blocks.numblocks[0]))
    found = getattr(blocks, "partitions", blocks)
    if not (isinstance(found, Iterable) or hasattr(found, "__getitem__")):
        raise InvalidInputError(
            f"the blocks must be an iterable of arrays, not {type(blocks).__name__}"
        )
    return iter(found)


def array_blocks(data: Any) -> ArrayBlocks:
    """One array as blocks. An array that must be copied to be read is cut into small ones."""
    library = library_of(data)
    array = data if isinstance(data, np.ndarray) else library.convert(data)
    shape = tuple(array.shape) if hasattr(array, "shape") else library.hold(array).shape
    if library.needs_wait or not shape or 0 in shape or library.is_compact(array):
        return ArrayBlocks(iter([array]), shape)
    step = max(1, _BLOCK_BYTES // (8 * math.prod(shape[1:])))
    blocks = (array[first : first + step] for first in range(0, shape[0], step))
    return ArrayBlocks(blocks, shape)


def infer_dtype(blocks: Any) -> TypedBlocks:
    """The `row_blocks` of `blocks`, with the dtype of the first that has rows.

    In a list of arrays, one block of floats makes a table of floats.
    """
    sequence = row_blocks(blocks)
    if not isinstance(blocks, Sequence) or any(_is_lazy(block) for block in blocks):
        return _peek_dtype(sequence)
    floats_first = sorted(blocks, key=lambda block: not _holds_floats(block))
    return TypedBlocks(sequence, _peek_dtype(iter(floats_first)).dtype)


def _holds_floats(block: Any) -> bool:
    return "float" in str(_peek_dtype(iter([block])).dtype)


def _peek_dtype(blocks: Iterator[Any]) -> TypedBlocks:
    """All of the blocks again, with the dtype of the first that has rows."""
    seen: collections.deque[Any] = collections.deque()
    dtype = None
    for block in blocks:
        if _is_lazy(block) and not is_dask_array(block):
            block = block.compute()
        seen.append(block)
        library = library_of(block)
        # A Dask array knows its dtype without being computed.
        array = library.convert(np.empty(1, block.dtype) if _is_lazy(block) else block)
        dtype = library.dtype(array)
        if 0 not in array.shape:
            break
    return TypedBlocks(_replay(seen, blocks), dtype)


def _replay(seen: collections.deque[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """As `itertools.chain`, but it lets go of each block that it has yielded."""
    while seen:
        yield seen.popleft()
    yield from rest


def write_blocks(
    edit: _native.Edit,
    blocks: Iterator[Any],
    shape: tuple[int, ...],
    owns: Callable[[int, int], bool],
) -> None:
    """Writes this rank's rows. `owns(start, end)` says whether it has any id in that range."""
    first = 0
    number = 0
    for block in blocks:
        rows = _known_rows(block)
        if not _is_lazy(block):
            rows = _write_block(edit, block, number, first, shape)
        elif rows is None or owns(first, first + rows):
            rows = _write_block(edit, block.compute(), number, first, shape)
        first += rows
        # Neither the loop's variable nor an `enumerate` may hold a block while the next is made.
        number += 1  # noqa: SIM113
        del block
    if first != shape[0]:
        raise InvalidInputError(
            f"the blocks hold {first} rows, but the shape {shape} needs {shape[0]}"
        )


def _known_rows(block: Any) -> int | None:
    """The number of rows of `block`, if it tells that without being computed."""
    shape = getattr(block, "shape", None)
    if isinstance(shape, tuple) and shape and isinstance(shape[0], int):
        return shape[0]
    return None


def _write_block(
    edit: _native.Edit, block: Any, number: int, first: int, shape: tuple[int, ...]
) -> int:
    """Writes `block` from the id `first` on, and returns its number of rows."""
    held = hold_array(block)
    if held.shape[:1] == (0,):
        return 0
    if len(held.shape) != len(shape) or held.shape[1:] != shape[1:]:
        raise InvalidInputError(
            f"block {number} has shape {tuple(held.shape)}, which does not fit {shape}"
        )
    if first + held.shape[0] > shape[0]:
        raise InvalidInputError(f"with block {number}, the blocks hold more than {shape[0]} rows")
    edit.write_rows(first, held.raw)
    return held.shape[0]
