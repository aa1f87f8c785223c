"""The model of the reference epoch, and its training step: run eagerly, or replayed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

DIM = 128
HIDDEN = 256
CLASSES = 47
SEEDS = 1024
FAN_OUT = [15, 10, 5]
# Eager steps before a capture, which create the optimizer's states and load the kernels.
_WARM_UP = 3

Layer = tuple[torch.Tensor, tuple[int, int]]
"""An `edge_index`, and the numbers of its sources and targets."""


class Inputs(NamedTuple):
    x: torch.Tensor
    layers: Sequence[Layer]
    labels: torch.Tensor
    x_pooled: torch.Tensor | None = None
    """It stands for the first layer's edges."""


class Trainer:
    """Three bipartite `SAGEConv` layers, with fused Adam."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        widths = ((DIM, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES))
        self._convs = [SAGEConv(*each).cuda() for each in widths]
        parameters = [each for conv in self._convs for each in conv.parameters()]
        self._optimizer = torch.optim.Adam(parameters, fused=True, capturable=True)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._steps = 0
        self.loss = torch.zeros((), device="cuda")

    def step(self, inputs: Inputs) -> None:
        x = inputs.x
        convs = self._convs
        if inputs.x_pooled is not None:
            first, *convs = convs
            x = (first.lin_l(inputs.x_pooled) + first.lin_r(x)).relu()
        for conv, (edge_index, size) in zip(convs, inputs.layers, strict=True):
            x = conv((x, x[: size[1]]), edge_index, size)
            if conv is not convs[-1]:
                x = x.relu()
        loss = F.cross_entropy(x[: len(inputs.labels)], inputs.labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        self.loss.copy_(loss.detach())

    def replay(self, inputs: Inputs) -> None:
        """As `step`, for `inputs` that always lie at the same addresses."""
        self._steps += 1
        if self._steps <= _WARM_UP:
            return self.step(inputs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self.step(inputs)
        self._graph.replay()
