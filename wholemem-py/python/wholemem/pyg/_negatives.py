"""Drawing the ends of negative links."""

import torch

from .._errors import InvalidInputError
from ._inputs import on_host

# As in PyG, a node that is too late is drawn again this often, and then gives way to the earliest.
_REDRAWS = 5


class Ends:
    """The nodes that one end of a negative link is drawn from: all alike, or by weight."""

    def __init__(self, count: int, weights: object, times: torch.Tensor | None, what: str) -> None:
        self._count = count
        self._times = times
        self._earliest = None if times is None or count == 0 else times.argmin()
        self._running_sums: torch.Tensor | None = None
        if weights is not None:
            values = on_host(weights).double()
            is_usable = values.isfinite().all() and (values >= 0).all() and values.sum() > 0
            if values.shape != (count,) or not is_usable:
                raise InvalidInputError(
                    f"{what} must have a finite number of 0 or more for each of {count} nodes, and "
                    "not only zeros"
                )
            self._running_sums = values.cumsum(0)

    def _any(self, count: int, random: torch.Generator) -> torch.Tensor:
        if self._running_sums is None:
            return torch.randint(max(self._count, 1), (count,), generator=random)
        # They lie above 0 and up to the total, so no node of weight 0 is found.
        points = 1 - torch.rand(count, dtype=torch.float64, generator=random)
        return torch.searchsorted(self._running_sums, points * self._running_sums[-1])

    def draw(
        self, count: int, limits: torch.Tensor | None, random: torch.Generator
    ) -> torch.Tensor:
        """If the nodes have times, each is no later than its one of `limits`."""
        nodes = self._any(count, random)
        if self._times is None or self._earliest is None or limits is None:
            return nodes
        for _ in range(_REDRAWS):
            late = (self._times[nodes] > limits).nonzero()[:, 0]
            nodes[late] = self._any(len(late), random)
        return nodes.where(self._times[nodes] <= limits, self._earliest)
