"""Filling a table from a lazy sequence of row blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import _native
from ._arguments import hold_array
from ._errors import InvalidInputError


def row_blocks(blocks: Any) -> Iterator[Any]:
    """The blocks of a Dask array or data frame, or those that `blocks` yields."""
    if hasattr(blocks, "numblocks"):
        return (blocks.blocks[i] for i in range(blocks.numblocks[0]))
    found = getattr(blocks, "partitions", blocks)
    if not (isinstance(found, Iterable) or hasattr(found, "__getitem__")):
        raise InvalidInputError(f"the blocks must be an iterable of arrays, not {type(blocks).__name__}")
    return iter(found)


def write_blocks(
    edit: _native.Edit, blocks: Iterator[Any], shape: tuple[int, ...], owns: Callable[[int, int], bool]
) -> None:
    """Writes this rank's rows. `owns` says whether it has any from one id to below another."""
    first = number = 0
    for block in blocks:
        lazy = hasattr(block, "compute")
        sizes = getattr(block, "shape", None)
        rows = sizes[0] if isinstance(sizes, tuple) and sizes and isinstance(sizes[0], int) else None
        if not lazy or rows is None or owns(first, first + rows):
            rows = _write(edit, block.compute() if lazy else block, number, first, shape)
        first, number = first + rows, number + 1
        # The loop would hold it while the next one is made.
        del block
    if first != shape[0]:
        raise InvalidInputError(f"the blocks hold {first} rows, but the shape {shape} needs {shape[0]}")


def _write(edit: _native.Edit, block: Any, number: int, first: int, shape: tuple[int, ...]) -> int:
    held = hold_array(block)
    if held.shape[:1] == (0,):
        return 0
    if len(held.shape) != len(shape) or held.shape[1:] != shape[1:]:
        raise InvalidInputError(f"block {number} has shape {tuple(held.shape)}, which does not fit {shape}")
    if first + held.shape[0] > shape[0]:
        raise InvalidInputError(f"with block {number}, the blocks hold more than {shape[0]} rows")
    edit.write(first, held.raw, False)
    return held.shape[0]
