"""Where the coming batches are sampled: in a stream of the GPU, or on a thread of the CPU."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from ._layout import Subgraph

# The samples of batches that the host has taken and the GPU has yet to run. A host that is further
# ahead waits, since it would otherwise fill the GPU with them.
_LEAD_BYTES = 1 << 30

Sampled = Callable[[], list[Subgraph]]


class Overlap:
    """None: a window is sampled when it is needed."""

    def ahead(self) -> contextlib.AbstractContextManager[Any]:
        """The block in which the work on coming batches is queued."""
        return contextlib.nullcontext()

    def begin(self, sample: Sampled) -> Sampled:
        """Starts `sample`, if it can run by itself. What it returns is called for the result."""
        return sample

    def note_window(self, subgraphs: list[Subgraph]) -> None:
        """The work on these `subgraphs` has been queued."""

    def hand_over(self, subgraph: Subgraph) -> None:
        """The caller is about to use `subgraph`."""


class OnThread(Overlap):
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "wholemem-loader")

    def begin(self, sample: Sampled) -> Sampled:
        return self._thread.submit(sample).result


class _Taken(NamedTuple):
    """A window that the caller has begun to take."""

    begun: torch.cuda.Event
    bytes: int


@functools.cache
def _stream(gpu: int) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps free memory for each stream."""
    return torch.cuda.Stream(gpu, priority=-1)


def _bytes(subgraphs: Iterable[Subgraph]) -> int:
    storages = (each.untyped_storage() for graph in subgraphs for each in graph.gpu_tensors())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class InStream(Overlap):
    """The stream waits for none of the caller's work, so the host may wait for it."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._stream = _stream(gpu)
        # For each window, its first subgraph, its size, and the end of the work on it.
        self._queued: collections.deque[tuple[Subgraph, int, torch.cuda.Event]] = (
            collections.deque()
        )
        self._ready: torch.cuda.Event | None = None
        self._taken: collections.deque[_Taken] = collections.deque()

    def ahead(self) -> contextlib.AbstractContextManager[Any]:
        while self._taken and self._taken[0].begun.query():
            self._taken.popleft()
        while len(self._taken) > 1 and sum(each.bytes for each in self._taken) > _LEAD_BYTES:
            self._stream.wait_event(self._taken.popleft().begun)
        return torch.cuda.stream(self._stream)

    def note_window(self, subgraphs: list[Subgraph]) -> None:
        if subgraphs:
            self._queued.append((subgraphs[0], _bytes(subgraphs), self._stream.record_event()))

    def hand_over(self, subgraph: Subgraph) -> None:
        current = torch.cuda.current_stream(self._gpu)
        if self._queued and self._queued[0][0] is subgraph:
            _, size, self._ready = self._queued.popleft()
            self._taken.append(_Taken(current.record_event(), size))
        if self._ready is not None:
            current.wait_event(self._ready)
        for tensor in subgraph.gpu_tensors():
            tensor.record_stream(current)
