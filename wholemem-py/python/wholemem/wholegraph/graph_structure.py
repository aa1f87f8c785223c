"""A graph as CSR arrays in tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InvalidInputError
from . import wholegraph_ops
from .graph_ops import _append_unique
from .tensor import WholeMemoryTensor

_Layers = list[torch.Tensor]


class _RefusedError(InvalidInputError, AssertionError):
    """WholeGraph refuses with assertions, which programs may catch."""


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise _RefusedError(message)


class GraphStructure:
    """One relation, in which row v lists the nodes that v draws from."""

    def __init__(self) -> None:
        self.node_count = 0
        self.edge_count = 0
        self.csr_row_ptr: Any = None
        self.csr_col_ind: Any = None
        self.node_attributes: dict[str, WholeMemoryTensor] = {}
        self.edge_attributes: dict[str, WholeMemoryTensor] = {}

    def set_csr_graph(self, csr_row_ptr: WholeMemoryTensor, csr_col_ind: WholeMemoryTensor) -> None:
        _require(
            csr_row_ptr.dim() == 1
            and csr_row_ptr.dtype == torch.int64
            and csr_row_ptr.shape[0] > 1,
            "the row pointers must be a list of two or more int64",
        )
        _require(
            csr_col_ind.dim() == 1 and csr_col_ind.dtype in (torch.int32, torch.int64),
            "the columns must be a list of int32 or int64",
        )
        self.node_count = csr_row_ptr.shape[0] - 1
        self.edge_count = csr_col_ind.shape[0]
        self.csr_row_ptr = csr_row_ptr
        self.csr_col_ind = csr_col_ind

    def set_node_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        _add_attribute(self.node_attributes, attr_name, attr_tensor, self.node_count)

    def set_edge_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        _add_attribute(self.edge_attributes, attr_name, attr_tensor, self.edge_count)

    def unweighted_sample_without_replacement_one_hop(
        self,
        center_nodes_tensor: torch.Tensor,
        max_sample_count: int,
        *,
        random_seed: int | None = None,
        need_center_local_output: bool = False,
        need_edge_output: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """As `wholegraph_ops.unweighted_sample_without_replacement`."""
        return wholegraph_ops.unweighted_sample_without_replacement(
            self.csr_row_ptr,
            self.csr_col_ind,
            center_nodes_tensor,
            max_sample_count,
            random_seed,
            need_center_local_output,
            need_edge_output,
        )

    def weighted_sample_without_replacement_one_hop(
        self,
        weight_name: str,
        center_nodes_tensor: torch.Tensor,
        max_sample_count: int,
        *,
        random_seed: int | None = None,
        need_center_local_output: bool = False,
        need_edge_output: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """As `wholegraph_ops.weighted_sample_without_replacement`, by an edge attribute."""
        _require(self.csr_row_ptr is not None, "call `set_csr_graph` first")
        with self.csr_row_ptr.table._gather_entry:
            _require(weight_name in self.edge_attributes, f"no edge attribute is {weight_name!r}")
        return wholegraph_ops.weighted_sample_without_replacement(
            self.csr_row_ptr,
            self.csr_col_ind,
            self.edge_attributes[weight_name],
            center_nodes_tensor,
            max_sample_count,
            random_seed,
            need_center_local_output,
            need_edge_output,
        )

    def multilayer_sample_without_replacement(
        self, node_ids: torch.Tensor, max_neighbors: Sequence[int], weight_name: str | None = None
    ) -> tuple[_Layers, _Layers, _Layers, _Layers]:
        """Samples a hop for each of `max_neighbors`, and expands every node again at each.

        Returns the nodes, the edges, the row pointers and the columns of each layer, the outermost
        first. The nodes end with `node_ids`.
        """
        nodes = [node_ids]
        edges: _Layers = []
        pointers: _Layers = []
        columns: _Layers = []
        for count in max_neighbors:
            if weight_name is None:
                drawn = self.unweighted_sample_without_replacement_one_hop(
                    nodes[0], count, need_center_local_output=True
                )
            else:
                drawn = self.weighted_sample_without_replacement_one_hop(
                    weight_name, nodes[0], count, need_center_local_output=True
                )
            offsets, neighbours, centres = drawn
            known, sources = _append_unique(self.csr_col_ind.table.group, nodes[0], neighbours)
            nodes.insert(0, known)
            edges.insert(0, torch.stack([sources, centres]))
            pointers.insert(0, offsets)
            columns.insert(0, sources)
        return nodes, edges, pointers, columns


def _add_attribute(
    attributes: dict[str, WholeMemoryTensor], name: str, tensor: WholeMemoryTensor, rows: int
) -> None:
    _require(name not in attributes, f"the attribute {name!r} is set already")
    _require(tensor.shape[0] == rows, f"{name!r} has {tensor.shape[0]} rows, not {rows}")
    attributes[name] = tensor
