"""Turns a sample into the index arrays of a batch, which may be padded or have a pooled hop."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from .._graph_inputs import NO_EDGE_TYPE, NO_NODE_TYPE, EdgeType
from .._group import Group
from .._sample import Sample
from ._inputs import Fields
from ._outputs import Outputs
from ._padding import Hops, Sizes
from ._values import Owner


class Ids:
    """The rows that a batch has of one owner's attributes: those of the first `hops` of `ids`."""

    def __init__(self, group: Group, ids: torch.Tensor, hops: Hops) -> None:
        self.real = ids[: sum(hops.counts)]
        self.hops = hops
        self.size = sum(hops.sizes)
        self._group = group
        self._padded = self.real if hops.counts == hops.sizes else None

    def padded(self) -> torch.Tensor:
        """With -1 for each spare node or edge."""
        if self._padded is None:
            out = self.real.new_empty(self.size)
            self._padded = self.hops.pad_values(self._group, self.real, -1, out)
        return self._padded

    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.real, self._padded


class Bags(NamedTuple):
    """Each target's sources, as positions among the source type's ids with the last hop's."""

    positions: torch.Tensor
    offsets: torch.Tensor


def sizes_of(sample: Sample, pools: bool) -> Sizes:
    """Those of the hops that its batch has."""
    counts = {**sample.nodes_per_hop, **sample.edges_per_hop}
    return {owner: per_hop[:-1] if pools else per_hop for owner, per_hop in counts.items()}


def _kind(owner: Owner) -> str:
    return "node" if isinstance(owner, str) else "edge"


class Subgraph:
    """A batch without the rows of its attributes.

    Args:
        sample: It has its fields by type.
        inputs: The number of its nodes or links.
        sizes: What it is padded to, if it is. It fits them.
        pools: Whether its last hop is pooled.
    """

    def __init__(
        self, group: Group, sample: Sample, inputs: int, sizes: Sizes | None, pools: bool
    ) -> None:
        self.padded = sizes is not None
        self.fields: Fields = {}
        """Those that it has already."""
        self.ids: dict[Owner, Ids] = {}
        """An edge type has none if its edges have lost their ids."""
        self.ids_with_last_hop: dict[str, Ids] = {}
        self.bags: dict[EdgeType, Bags] = {}
        self._group = group
        self._inputs = inputs
        self._edge_index: dict[EdgeType, torch.Tensor] = sample.edge_index
        # A link's ends and its negatives count as one input.
        self._batch = {name: each % max(inputs, 1) for name, each in (sample.batch or {}).items()}

        counts = sizes_of(sample, pools)
        for owner, ids in {**sample.nodes, **sample.edge_ids}.items():
            hops = Hops(counts[owner], (sizes or counts)[owner])
            self.ids[owner] = Ids(group, ids, hops)
            self.fields[owner, f"num_sampled_{_kind(owner)}s"] = list(hops.sizes)
        if pools:
            self._add_bags(sample)
        if not self.padded:
            self._add_index_fields()

    def _add_index_fields(self) -> None:
        for owner, ids in self.ids.items():
            self.fields[owner, f"{_kind(owner)[0]}_id"] = ids.real
        for name, batch in self._batch.items():
            self.fields[name, "batch"] = batch[: self.ids[name].size]
        for edge_type, edge_index in self._edge_index.items():
            kept = edge_index[:, : self.ids[edge_type].size]
            self.fields[edge_type, "edge_index"] = kept.contiguous()

    def padded_fields(self, outputs: Outputs) -> Fields:
        """Writes the index arrays of a padded batch."""
        fields: Fields = {}

        def new(owner: Owner, name: str, *rows: int, dtype: torch.dtype = torch.int64) -> Any:
            fields[owner, name] = outputs.empty(
                (owner, name, "index"), (*rows, self.ids[owner].size), dtype
            )
            return fields[owner, name]

        for owner, ids in self.ids.items():
            # A spare gets a valid id, since models look ids up in tensors of their own.
            out = new(owner, f"{_kind(owner)[0]}_id")
            mask = new(owner, f"{_kind(owner)}_mask", dtype=torch.bool)
            ids.hops.pad_values(self._group, ids.real, 0, out, mask)
        for name, batch in self._batch.items():
            self.ids[name].hops.pad_values(self._group, batch, self._inputs, new(name, "batch"))
        for edge_type, edge_index in self._edge_index.items():
            ends = [self.ids[edge_type[0]].hops, self.ids[edge_type[2]].hops]
            out = new(edge_type, "edge_index", 2)
            self.ids[edge_type].hops.pad_edges(self._group, edge_index, ends, out)
        return fields

    def add_masks(self) -> None:
        """For a batch that could not be padded."""
        for owner, ids in self.ids.items():
            self.fields[owner, f"{_kind(owner)}_mask"] = torch.ones_like(ids.real, dtype=torch.bool)

    def _add_bags(self, sample: Sample) -> None:
        for name, nodes in sample.nodes.items():
            counts = sample.nodes_per_hop[name]
            hops = Hops(counts, [*self.ids[name].hops.sizes, counts[-1]])
            self.ids_with_last_hop[name] = Ids(self._group, nodes, hops)
        for edge_type, edge_index in sample.edge_index.items():
            source_type, _, target_type = edge_type
            if self.padded:
                counts = sample.edges_per_hop[edge_type]
                ends = [self.ids_with_last_hop[name].hops for name in (source_type, target_type)]
                out = torch.empty_like(edge_index)
                edge_index = Hops(counts, counts).pad_edges(self._group, edge_index, ends, out)
            firsts = torch.arange(self.ids[target_type].size + 1, device=edge_index.device)
            offsets = torch.searchsorted(edge_index[1], firsts, out_int32=True)
            self.bags[edge_type] = Bags(edge_index[0].int(), offsets)

    def gpu_tensors(self) -> Iterator[torch.Tensor]:
        values = itertools.chain(
            self.fields.values(),
            self._edge_index.values(),
            self._batch.values(),
            *(ids.tensors() for ids in (*self.ids.values(), *self.ids_with_last_hop.values())),
            *self.bags.values(),
        )
        return (each for each in values if isinstance(each, torch.Tensor) and each.is_cuda)


def add_reverse_edges(group: Group, subgraph: Subgraph, sample: Sample) -> None:
    """Makes the edges PyG's "bidirectional" ones, which no longer come hop by hop."""
    rows = {name: edge_index[0] for name, edge_index in sample.edge_index.items()}
    columns = {name: edge_index[1] for name, edge_index in sample.edge_index.items()}
    if NO_EDGE_TYPE in rows:
        arrays = [each[NO_EDGE_TYPE] for each in (rows, columns, sample.edge_ids)]
        both = SamplerOutput(sample.nodes[NO_NODE_TYPE], *arrays).to_bidirectional()
        found = {NO_EDGE_TYPE: (both.row, both.col, both.edge)}
    else:
        both = HeteroSamplerOutput(sample.nodes, rows, columns, sample.edge_ids).to_bidirectional()
        found = {name: (both.row[name], both.col[name], both.edge[name]) for name in rows}
    for node_type in sample.nodes:
        del subgraph.fields[node_type, "num_sampled_nodes"]
    for name, (sources, targets, edge_ids) in found.items():
        del subgraph.fields[name, "num_sampled_edges"]
        del subgraph.ids[name]
        subgraph.fields[name, "edge_index"] = torch.stack([sources, targets])
        subgraph.fields[name, "e_id"] = edge_ids
        if edge_ids is not None:
            counts = [len(edge_ids)]
            subgraph.ids[name] = Ids(group, edge_ids, Hops(counts, counts))


class Layer(NamedTuple):
    """What one layer of a model works on."""

    edge_index: torch.Tensor
    size: tuple[int, int]
    """The numbers of its sources and its targets, which are the first nodes of their types."""


def layers(
    edge_index: torch.Tensor, edges: Sequence[int], sources: Sequence[int], targets: Sequence[int]
) -> list[Layer]:
    """The outermost first, from the counts of each hop."""
    found = []
    for hops in range(len(edges), 0, -1):
        size = (sum(sources[: hops + 1]), sum(targets[:hops]))
        found.append(Layer(edge_index[:, : sum(edges[:hops])], size))
    return found
