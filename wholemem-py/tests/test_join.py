"""Uneven batches under DDP, beside one process that trains on the same batches."""

import contextlib

import pytest
import torch
from ranks import Pool, only_gpu, run
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import wholemem as wm

ROWS = 16


class Model(nn.Module):
    def __init__(self, embedding, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = embedding
        self.head = nn.Linear(4, 1)
        self.recompute = recompute
        self.register_buffer("offset", torch.ones(1))

    def hidden(self, ids):
        return self.embedding(ids).tanh()

    def forward(self, ids):
        hidden = (
            checkpoint(self.hidden, ids, use_reentrant=False)
            if self.recompute
            else self.hidden(ids)
        )
        return (self.head(hidden) + self.offset).square().mean()


def batch(epoch, number, rank, device):
    return (torch.arange(6, device=device) * (number + 2) + 3 * rank + epoch) % ROWS


def scheduled(optimizer):
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def train_alone(start, batches, device):
    model = Model(nn.Embedding.from_pretrained(start, freeze=False)).to(device)
    sparse, scheduler = scheduled(torch.optim.SGD(model.embedding.parameters(), 0.5))
    dense = torch.optim.SGD(model.head.parameters(), 0.1)
    for epoch in range(2):
        for number in range(max(batches)):
            for rank in (rank for rank, count in enumerate(batches) if number < count):
                (model(batch(epoch, number, rank, device)) / len(batches)).backward()
            for stepper in (sparse, dense, scheduler):
                stepper.step()
            model.zero_grad()
    return model


def train_unevenly(group, batches, ours_outside, variant):
    model = Model(wm.torch.Embedding(ROWS, 4, layout="hierarchy", seed=1), variant == "recompute")
    model.to(group.device)
    expected = train_alone(model.embedding.table[torch.arange(ROWS)], batches, group.device)
    ddp = DistributedDataParallel(model, find_unused_parameters=variant == "unused")
    sparse, scheduler = scheduled(wm.torch.SGD(model, 0.5, average=True))
    dense = torch.optim.SGD(model.parameters(), 0.1)
    features = wm.Table.from_array(torch.arange(ROWS), layout="distributed")
    for epoch in range(2):
        outer, inner = (group.join(), ddp.join()) if ours_outside else (Join([ddp]), group.join())
        with outer, inner:
            for number in range(batches[group.rank]):
                ids = features.prefetch(batch(epoch, number, group.rank, group.device)).wait()
                if variant == "accumulate":
                    with ddp.no_sync():
                        (ddp(ids) / 2).backward()
                (ddp(ids) / (2 if variant == "accumulate" else 1)).backward()
                for stepper in (sparse, dense, scheduler):
                    stepper.step()
                ddp.zero_grad()
    torch.testing.assert_close(
        model.embedding.table[torch.arange(ROWS)], expected.embedding.weight.data
    )
    torch.testing.assert_close(model.head.weight, expected.head.weight)


CASES = [
    ([3, 4, 3, 3], "plain"),
    ([0, 1, 4, 2], "recompute"),
    ([2, 3, 1, 3], "accumulate"),
    ([1, 1, 1, 3], "unused"),
]


@pytest.mark.parametrize("ours_outside", [True, False])
@pytest.mark.parametrize(("batches", "variant"), CASES)
def test_two_uneven_epochs_with_a_scheduler(device, batches, ours_outside, variant):
    run(device, "0011", train_unevenly, batches, ours_outside, variant)


@only_gpu
def test_uneven_epochs_with_ddp_over_nccl(device):
    with Pool(device, "0011", backend="nccl") as pool:
        for number, (batches, variant) in enumerate(CASES):
            pool.run(train_unevenly, batches, number % 2, variant)


def stop_at_the_first_rank_without_batches(group):
    model = Model(wm.torch.Embedding(ROWS, 4, layout="hierarchy")).to(group.device)
    ddp = DistributedDataParallel(model)
    sparse = wm.torch.SGD(model, 0.5)
    steps = 0
    with (
        contextlib.suppress(RuntimeError),
        group.join(),
        Join([ddp], throw_on_early_termination=True),
    ):
        for number in range(2 + group.rank):
            ddp(batch(0, number, group.rank, group.device)).backward()
            sparse.step()
            steps += 1
    with pytest.raises(wm.UnsupportedError, match=r"group\.join"):
        Join([ddp, sparse])
    assert model.embedding.table[:].shape == (ROWS, 4)
    return steps


def test_torchs_early_termination_leaves_the_group_usable(device):
    assert run(device, "0011", stop_at_the_first_rank_without_batches) == [2] * 4


def disagree_on_the_rate(group):
    own = group.duplicate()
    optimizer = wm.torch.SGD(wm.torch.Embedding(4, 2, group=own), lr=0.1 * (1 + group.rank))
    with own.join(), pytest.raises(wm.MismatchError, match="lr"):
        optimizer.step()


def test_ranks_that_never_fell_behind_must_agree_on_the_rate(device):
    run(device, "0011", disagree_on_the_rate)
