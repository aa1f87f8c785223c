"""Operations on sampled subgraphs."""

from typing import Any

import torch

from .. import _native
from .._arguments import hold_array
from .._errors import InvalidInputError
from .._group import Group
from .._init import init
from .._libraries import current_stream


def _check_ids(ids: Any, what: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(ids, torch.Tensor) or ids.dim() != 1 or ids.dtype not in dtypes:
        names = " or ".join(str(dtype) for dtype in dtypes)
        raise InvalidInputError(f"{what} must be a tensor of one dimension and {names}")


def _append_unique(
    group: Group, targets: torch.Tensor, neighbours: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    _check_ids(targets, "the targets", (torch.int32, torch.int64))
    _check_ids(neighbours, "the neighbours", (torch.int32, torch.int64))
    nodes = torch.empty(len(targets) + len(neighbours), dtype=torch.int64, device=group.device)
    mapping = nodes.new_empty(len(neighbours))
    arrays = (targets.to(group.device), neighbours.to(group.device), nodes, mapping)
    held = [hold_array(array) for array in arrays]
    raw = [array.raw for array in held]
    count = _native.append_unique(group._native, raw[:2], raw[2:], current_stream(group._gpu))
    return nodes[:count].to(targets.dtype, copy=True), mapping.int()


def append_unique(
    target_node_tensor: torch.Tensor,
    neighbor_node_tensor: torch.Tensor,
    need_neighbor_raw_to_unique: bool = False,
) -> Any:
    """The targets, and then each other neighbour once. With the flag, also each one's position."""
    if getattr(target_node_tensor, "dtype", None) != getattr(neighbor_node_tensor, "dtype", None):
        raise InvalidInputError("the targets and the neighbours must have the same dtype")
    nodes, mapping = _append_unique(init(), target_node_tensor, neighbor_node_tensor)
    return (nodes, mapping) if need_neighbor_raw_to_unique else nodes


def add_csr_self_loop(
    csr_row_ptr_tensor: torch.Tensor, csr_col_ptr_tensor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Puts the column r first in each row r, even if the row has it already."""
    _check_ids(csr_row_ptr_tensor, "the row pointers", (torch.int32,))
    _check_ids(csr_col_ptr_tensor, "the columns", (torch.int32,))
    device = csr_row_ptr_tensor.device
    rows = torch.arange(len(csr_row_ptr_tensor), dtype=torch.int32, device=device)
    edges = torch.arange(len(csr_col_ptr_tensor), dtype=torch.int32, device=device)
    pointers = csr_row_ptr_tensor + rows
    columns = csr_col_ptr_tensor.new_empty(len(edges) + len(rows) - 1)
    columns[pointers[:-1]] = rows[:-1]
    loops_before = torch.searchsorted(csr_row_ptr_tensor.contiguous(), edges, right=True)
    columns[edges + loops_before] = csr_col_ptr_tensor
    return pointers, columns
