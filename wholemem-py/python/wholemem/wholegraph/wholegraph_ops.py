"""One hop of sampling, from CSR arrays that lie in tensors.

The tensors stay the program's own, which it may write at any time. So nothing is copied into a
`Graph`: each call gathers the centres' bounds, draws positions, and gathers the columns there.
"""

import operator
from typing import Any, NamedTuple

import torch

from .. import _native
from .._arguments import hold_array
from .._errors import InvalidInputError, OutOfRangeError, UnsupportedError
from .._graph_inputs import NO_EDGE_TYPE, NO_NODE_TYPE
from .._libraries import current_stream
from .._sample import Call, Sample, sampling
from .graph_ops import _check_ids
from .tensor import WholeMemoryTensor

_IDS = (torch.int32, torch.int64)


class _Lists(NamedTuple):
    """The centres' lists, as if they lay end to end."""

    degrees: torch.Tensor
    begins: torch.Tensor
    shifts: torch.Tensor
    """For each, from its place here to its place among the graph's edges."""
    edges: int
    max_degree: int


def _check_tensor(tensor: Any, what: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, WholeMemoryTensor) or tensor.dim() != 1 or tensor.dtype not in dtypes:
        names = " or ".join(str(dtype) for dtype in dtypes)
        raise InvalidInputError(f"{what} must be a WholeMemoryTensor of one dimension and {names}")


def _check_graph(pointers: Any, columns: Any, weights: Any) -> None:
    _check_tensor(pointers, "the row pointers", (torch.int64,))
    _check_tensor(columns, "the columns", _IDS)
    tensors = [pointers, columns]
    if weights is not None:
        _check_tensor(weights, "the weights", (torch.float32, torch.float64))
        if weights.shape != columns.shape:
            raise InvalidInputError(f"{columns.shape[0]} edges have {weights.shape[0]} weights")
        tensors.append(weights)
    if len({(each.table.group, each.table._collective) for each in tensors}) > 1:
        raise UnsupportedError(
            "a graph's tensors need one communicator, and memory types that are all mapped "
            "(continuous, chunked) or all not (distributed, hierarchy)"
        )


def _check_centres(centres: torch.Tensor, nodes: int) -> None:
    if len(centres):
        for centre in torch.stack(centres.aminmax()).tolist():
            if not 0 <= centre < nodes:
                raise OutOfRangeError(f"the centre {centre} is out of range for {nodes} nodes")


def _lists_of(bounds: torch.Tensor, graph_edges: int) -> _Lists:
    """`bounds` holds the starts of the lists, and then their ends."""
    starts, ends = bounds.view(2, -1)
    degrees = ends - starts
    sums = degrees.cumsum(0)
    begins = sums - degrees
    if not len(degrees):
        return _Lists(degrees, begins, begins, 0, 0)
    facts = torch.stack([sums[-1], *degrees.aminmax(), *bounds.aminmax()])
    edges, min_degree, max_degree, lowest, highest = facts.tolist()
    if min_degree < 0 or lowest < 0 or highest > graph_edges:
        raise InvalidInputError(f"the row pointers fall, or point past the {graph_edges} edges")
    return _Lists(degrees, begins, starts - begins, edges, max_degree)


def _all_positions(lists: _Lists) -> torch.Tensor:
    shifts = lists.shifts.repeat_interleave(lists.degrees, output_size=lists.edges)
    return shifts.add_(torch.arange(lists.edges, device=shifts.device))


def _usable_weights(weights: torch.Tensor) -> torch.Tensor:
    """A weight of 0 is no mask here: its edge is drawn once the others have been."""
    if not (weights.isfinite() & (weights >= 0)).all():
        raise InvalidInputError("weights must be finite and not negative")
    return weights.clamp_(min=torch.finfo(torch.float64).tiny)


def _draw(tensor: WholeMemoryTensor, lists: _Lists, weights: Any, count: int, seed: Any) -> Sample:
    group = tensor.table.group
    numbers = torch.arange(len(lists.degrees), device=group.device)
    call = Call({NO_NODE_TYPE: len(numbers)}, [NO_EDGE_TYPE], group._gpu)
    ((_, raw_numbers),), _, _ = call.batch(numbers, None, None)
    raw_weights = None if weights is None else hold_array(_usable_weights(weights)).raw
    described = (raw_numbers, call.numbers(lists.begins, "begins"), lists.edges, raw_weights)
    settings = sampling([count], seed, False, "uniform", {})
    stream = current_stream(group._gpu)
    _native.draw_positions(group._native, described, settings, call.allocate, stream)
    return call.samples[0]


def _sample(
    pointers: WholeMemoryTensor,
    columns: WholeMemoryTensor,
    weights: WholeMemoryTensor | None,
    centres: torch.Tensor,
    count: int,
    seed: int | None,
    wanted: tuple[bool, bool],
) -> tuple[torch.Tensor, ...]:
    """`wanted` says whether to add each edge's centre, and whether to add its position."""
    _check_tensor(pointers, "the row pointers", (torch.int64,))
    entry = pointers.table._gather_entry
    with entry:
        _check_graph(pointers, columns, weights)
        count = operator.index(count)
        _check_ids(centres, "the centres", _IDS)
        centres = centres.to(pointers.table.group.device, torch.int64)
        _check_centres(centres, pointers.shape[0] - 1)
        bound_ids = torch.cat([centres, centres + 1])
    bounds = pointers.gather(bound_ids)

    with entry:
        lists = _lists_of(bounds, columns.shape[0])
        takes_all = not 0 < count < lists.max_degree
        weighed = centres[:0] if takes_all or weights is None else _all_positions(lists)
    values = None if weights is None else weights.gather(weighed, force_dtype=torch.float64)

    with entry:
        drawn = _draw(
            columns, lists, None if takes_all else values, -1 if takes_all else count, seed
        )
        own_centres = drawn.edge_index[1]
        positions = drawn.edge_ids.add_(lists.shifts[own_centres])
        counts = lists.degrees if takes_all else lists.degrees.clamp(max=count)
        offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        extras = [own_centres.int()] if wanted[0] else []
        if wanted[1]:
            extras.append(positions)
    return offsets, columns.gather(positions), *extras


def unweighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Draws up to `max_sample_count` edges for each centre, or all if that is 0 or less.

    Returns the offsets and the neighbours, and then if asked each edge's centre and position.
    """
    return _sample(
        wm_csr_row_ptr_tensor,
        wm_csr_col_ptr_tensor,
        None,
        center_nodes_tensor,
        max_sample_count,
        random_seed,
        (need_center_local_output, need_edge_output),
    )


def weighted_sample_without_replacement(
    wm_csr_row_ptr_tensor: WholeMemoryTensor,
    wm_csr_col_ptr_tensor: WholeMemoryTensor,
    wm_csr_weight_ptr_tensor: WholeMemoryTensor,
    center_nodes_tensor: torch.Tensor,
    max_sample_count: int,
    random_seed: int | None = None,
    need_center_local_output: bool = False,
    need_edge_output: bool = False,
) -> tuple[torch.Tensor, ...]:
    """As `unweighted_sample_without_replacement`, by weight."""
    return _sample(
        wm_csr_row_ptr_tensor,
        wm_csr_col_ptr_tensor,
        wm_csr_weight_ptr_tensor,
        center_nodes_tensor,
        max_sample_count,
        random_seed,
        (need_center_local_output, need_edge_output),
    )
