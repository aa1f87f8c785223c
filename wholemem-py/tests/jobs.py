"""A small training job with some of everything that a checkpoint must keep."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler

import wholemem as wm


class Model(nn.Module):
    def __init__(self, group, rows, width):
        super().__init__()
        self.rows = wm.torch.Embedding(rows, 8, dtype="bfloat16", group=group)
        self.norm = nn.BatchNorm1d(8)
        self.first = nn.Linear(8, 8)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.head = nn.Linear(8, width)
        self.register_buffer("noise", torch.randn(8, dtype=torch.bfloat16))
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        hidden = self.tied(nn.functional.dropout(self.first(self.rows(ids).float()), 0.2))
        return self.head(self.norm(hidden) + self.noise) * self.gain


class Job:
    def __init__(self, group, seed, ddp=False, rows=50, width=2):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(100 * seed + group.rank)
        self.device = group.device
        self.model = Model(group, rows, width).to(group.device)
        self.trained = self.model
        if ddp:
            self.trained = nn.parallel.DistributedDataParallel(
                self.model, find_unused_parameters=True
            )
        self.sparse = wm.torch.Adam(self.model, lr=0.01 * seed)
        self.dense = torch.optim.AdamW(self.model.parameters(), lr=0.01 * seed)
        stages = [
            lr_scheduler.LinearLR(self.dense, total_iters=2),
            lr_scheduler.MultiStepLR(self.dense, [2, 3]),
        ]
        self.schedulers = [
            lr_scheduler.MultiStepLR(self.sparse, [2, 5]),
            lr_scheduler.SequentialLR(self.dense, stages, [2]),
        ]
        self.scaler = torch.amp.GradScaler(group.device[:4], init_scale=4.0, growth_interval=2)
        self.objects = {
            "model": self.trained,
            "sparse": self.sparse,
            "dense": self.dense,
            "schedulers": self.schedulers,
            "scaler": self.scaler,
        }

    def train(self, steps):
        for _ in range(steps):
            ids = torch.randint(50, (16,)).to(self.device)
            target = np.random.normal() + random.gauss()
            self.model.zero_grad()
            self.scaler.scale((self.trained(ids) - target).square().mean()).backward()
            self.scaler.step(self.sparse)
            self.scaler.step(self.dense)
            self.scaler.update()
            for scheduler in self.schedulers:
                scheduler.step()

    def state(self):
        """A copy of all that training changes, on the host."""
        tables = [self.model.rows.table, *self.sparse.states(self.model.rows).values()]
        ids = torch.arange(len(tables[0]))
        state = {
            "tables": [table.gather(ids) for table in tables],
            "weights": [
                each.detach() for each in (*self.model.parameters(), *self.model.buffers())
            ],
            "sparse": {**self.sparse.param_groups[0], "params": None},
            "others": [each.state_dict() for each in (self.dense, *self.schedulers, self.scaler)],
            "random": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        }
        return copy.deepcopy(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
        )


def assert_same(found, expected, path=""):
    """Checks types and bits, all the way down."""
    assert type(found) is type(expected), path
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: path + text)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, err_msg=path, strict=True)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert found == expected, path
