"""WholeGraph's two loops over the reference epoch."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import pylibwholegraph.binding.wholememory_binding as binding
import pylibwholegraph.torch as wgth
import torch
from epoch_steps import DIM, FAN_OUT, SEEDS, Inputs, Trainer
from pylibwholegraph.torch import wholegraph_env

_PADDING_BATCHES = 16


def copy_of(values: torch.Tensor, location: str) -> Any:
    comm = wgth.get_global_communicator()
    shape = list(values.shape)
    tensor = wgth.create_wholememory_tensor(comm, "continuous", location, shape, values.dtype, None)
    tensor.get_local_tensor()[0].copy_(values)
    return tensor


def structure_of(edge_index: torch.Tensor, nodes: int) -> Any:
    """`edge_index` is in CSC order."""
    degrees = torch.bincount(edge_index[1], minlength=nodes)
    offsets = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
    structure = wgth.GraphStructure()
    structure.set_csr_graph(copy_of(offsets, "cuda"), copy_of(edge_index[0].int(), "cuda"))
    return structure


def _room_for(counts: Sequence[int]) -> int:
    """The same margin as wholemem's loader takes."""
    return 8 * (math.ceil((max(counts) + 3 * statistics.stdev(counts)) / 8) + 1)


class Loops:
    def __init__(self, structure: Any, features: Any, labels: torch.Tensor, seeds: torch.Tensor):
        self._structure = structure
        self._features = features
        self._labels = labels
        self._seeds = seeds.int()
        self.trainer = Trainer()
        self.last: tuple[torch.Tensor, torch.Tensor]
        """The ids and the rows of the last batch."""

        samples = [self._sample(each) for each in self._batches()[:_PADDING_BATCHES]]
        self._room = [_room_for([len(nodes[i]) for nodes, _ in samples]) for i in range(4)]
        edges = [_room_for([layers[i].shape[1] for _, layers in samples]) for i in range(3)]
        self.fixed = Inputs(
            x=torch.zeros(self._room[0], DIM, device="cuda"),
            layers=[
                (labels.new_zeros(2, count), (self._room[i], self._room[i + 1]))
                for i, count in enumerate(edges)
            ],
            labels=labels.new_zeros(SEEDS),
        )

    def _batches(self) -> Sequence[torch.Tensor]:
        return self._seeds[torch.randperm(len(self._seeds), device="cuda")].split(SEEDS)

    def _sample(self, seeds: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        nodes, layers, _, _ = self._structure.multilayer_sample_without_replacement(seeds, FAN_OUT)
        return nodes, layers

    def _step(self, nodes: list[torch.Tensor], edges: list[torch.Tensor]) -> None:
        x = self._features.gather(nodes[0])
        layers = [(each.long(), (len(nodes[i]), len(nodes[i + 1]))) for i, each in enumerate(edges)]
        self.trainer.step(Inputs(x, layers, self._labels[nodes[-1]]))
        self.last = nodes[0], x

    def plain(self) -> None:
        for seeds in self._batches():
            self._step(*self._sample(seeds))

    def tuned(self) -> None:
        """Padded and replayed, with the rows gathered straight into the graph's input."""
        for seeds in self._batches():
            nodes, edges = self._sample(seeds)
            if not self._pad(nodes, edges):
                self._step(nodes, edges)
                continue
            x = self.fixed.x[: len(nodes[0])]
            binding.wholememory_gather_op(
                self._features.wmb_tensor,
                wholegraph_env.wrap_torch_tensor(nodes[0]),
                wholegraph_env.wrap_torch_tensor(x),
                wholegraph_env.get_wholegraph_env_fns(),
                wholegraph_env.get_stream(),
            )
            torch.index_select(self._labels, 0, seeds, out=self.fixed.labels)
            self.trainer.replay(self.fixed)
            self.last = nodes[0], x

    def _pad(self, nodes: list[torch.Tensor], edges: list[torch.Tensor]) -> bool:
        """Says whether the batch fits."""
        if any(len(each) >= room for each, room in zip(nodes, self._room, strict=True)):
            return False
        for layer, (fixed, (_, targets)) in enumerate(self.fixed.layers):
            count = edges[layer].shape[1]
            if count > fixed.shape[1]:
                return False
            first_spare = len(nodes[layer + 1])
            turns = torch.arange(fixed.shape[1] - count, device="cuda")
            fixed[:, :count] = edges[layer]
            fixed[:, count:] = first_spare + turns % (targets - first_spare)
        return True
