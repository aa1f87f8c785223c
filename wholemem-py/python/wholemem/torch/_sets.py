"""The sets into which an optimizer divides its embeddings: each takes one collective call."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .. import _native
from .._collective import NO_PEERS, Call, call_in_order
from .._gradients import Gradients
from .._group import Group
from .._step import Batch
from .._tensors import raw_tensor
from ._embedding import Embedding


class Trained(NamedTuple):
    embedding: Embedding
    native: _native.Optimizer
    name: str
    """Its path in the module that the optimizer was given, or "" if it was given by itself."""
    group_index: int


class StepSet(NamedTuple):
    """Embeddings of one group, with distinct tables, that are stepped in one call."""

    group: Group
    members: list[Trained]
    native: _native.OptimizerSet


class Planned(NamedTuple):
    """A set's call, which has been checked."""

    set: StepSet
    gradients: list[Gradients]
    batch: Batch
    stream: int

    def step(self, overflow: torch.Tensor | None) -> None:
        """Applies the gradients, and clears them. Collective."""
        flag = None if overflow is None else raw_tensor(overflow, self.set.group._gpu)
        self.set.native.step(self.batch.tables, flag, self.stream, True)
        for gradients in self.gradients:
            gradients.clear()

    def measure(self, out: torch.Tensor) -> None:
        """Writes the sum of the gradients' squares to `out`. Collective."""
        raw_out = raw_tensor(out, self.set.group._gpu)
        self.set.native.measure(self.batch.tables, raw_out, self.stream)


def _divide(trained: Iterable[Trained]) -> list[list[Trained]]:
    sets: list[list[Trained]] = []
    for each in trained:
        table = each.embedding.table
        for members in sets:
            tables = [member.embedding.table for member in members]
            is_new = not any(other._native.is_same(table._native) for other in tables)
            if tables[0].group is table.group and is_new:
                members.append(each)
                break
        else:
            sets.append([each])
    return sets


def _natives(members: list[Trained]) -> list[_native.Optimizer]:
    return [member.native for member in members]


def create_sets(trained: Iterable[Trained], old: list[StepSet]) -> list[StepSet]:
    """Collective on each group of ranks whose embeddings have changed."""
    sets = []

    def create(members: list[Trained]) -> None:
        native = _native.OptimizerSet(_natives(members))
        sets.append(StepSet(members[0].embedding.table.group, members, native))

    calls = []
    for members in _divide(trained):
        known = [each for each in old if _natives(each.members) == _natives(members)]
        if known:
            kept = known[0]._replace(members=members)
            calls.append(Call(NO_PEERS, functools.partial(sets.append, kept)))
        else:
            entry = members[0].embedding.table.group._entry
            calls.append(Call(entry, functools.partial(create, members)))
    call_in_order(calls)
    return sets
