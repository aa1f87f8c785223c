"""Seeded random training programs, each run on our embeddings and on torch's, which must agree.

WHOLEMEM_TEST_PROGRAMS sets their number.
"""

import functools
import os
import random
import warnings
from typing import NamedTuple

import pytest
import torch
from ranks import placements, run
from torch import nn

import wholemem as wm

PROGRAMS = int(os.environ.get("WHOLEMEM_TEST_PROGRAMS", 60))
ROWS = 12
DIM = 4
BATCH = 5
EPS = 1e-3
BETAS = (0.9, 0.999)
ALPHA = 0.99
LEVELS = ["", "towers", "towers.0", "towers.0.user", "towers.1", "towers.1.0", "head"]


class Bags(NamedTuple):
    ragged: bool
    weights: str | None


class Dense(nn.Module):
    """torch's embedding, beside a parameter whose gradient shows which rows have one."""

    def __init__(self, start, padding_idx, mode=None):
        super().__init__()
        settings = {"freeze": False, "padding_idx": padding_idx}
        if mode is None:
            self.rows = nn.Embedding.from_pretrained(start.clone(), **settings)
            self.uses = nn.Embedding.from_pretrained(start[:, :1] * 0, **settings)
        else:
            self.rows = nn.EmbeddingBag.from_pretrained(start.clone(), mode=mode, **settings)
            self.uses = nn.EmbeddingBag.from_pretrained(start[:, :1] * 0, mode="sum", **settings)
        self.states = {name: start * 0 for name in ("m", "v", "t")}

    def forward(self, *ids, **weights):
        zeros = self.uses(*ids)
        if zeros.requires_grad:
            zeros.register_hook(torch.ones_like)
        return self.rows(*ids, **weights) + zeros

    def is_finite(self):
        return self.rows.weight.grad is None or self.rows.weight.grad.isfinite().all()

    @torch.no_grad()
    def step(self, method, lr, decay, scale):
        """The formulas of the manual, on the rows that have a gradient."""
        if self.uses.weight.grad is None:
            return
        used = self.uses.weight.grad[:, 0] != 0
        w = self.rows.weight[used]
        g = self.rows.weight.grad[used] * scale
        m, v, t = (state[used] for state in self.states.values())
        w, g = (w * (1 - lr * decay), g) if method == "AdamW" else (w, g + decay * w)
        if method.startswith("Adam"):
            m = m.lerp(g, 1 - BETAS[0])
            v = v.lerp(g * g, 1 - BETAS[1])
            t = t + 1
            g = m / (1 - BETAS[0] ** t) / ((v / (1 - BETAS[1] ** t)).sqrt() + EPS)
        elif method != "SGD":
            v = v + g * g if method == "Adagrad" else v.lerp(g * g, 1 - ALPHA)
            g = g / (v.sqrt() + EPS)
        self.rows.weight[used] = w - lr * g
        for state, new in zip(self.states.values(), (m, v, t), strict=True):
            state[used] = new


class Model(nn.Module):
    def __init__(self, user, item, mode):
        super().__init__()
        self.mode = mode
        torch.manual_seed(0)
        self.towers = nn.ModuleList([nn.Module(), nn.Sequential()])
        self.head = nn.Linear(DIM, 2)
        self.position = nn.Parameter(torch.randn(BATCH, DIM))
        # One arrives after its parent has been registered, and the other without any registration.
        self.towers[0].user = user
        self.towers[1].insert(0, item)

    def embeddings(self):
        return self.towers[0].user, self.towers[1][0]

    def item(self, ids, bags):
        """A row for each id. Where items are pooled, that of a bag of it and its neighbours."""
        item = self.embeddings()[1]
        if self.mode is None:
            return item(ids)
        members = torch.stack([ids.flatten().roll(shift) for shift in range(3)], 1)
        weights = None
        if self.mode == "sum" and bags.weights == "fixed":
            weights = members / ROWS - 0.4
        elif self.mode == "sum" and bags.weights == "trained":
            weights = self.position.flatten()[members]
        if not bags.ragged:
            return item(members, per_sample_weights=weights).view(*ids.shape, DIM)
        sizes = ids.flatten() % 4
        kept = torch.arange(3, device=ids.device) < sizes[:, None]
        weights = None if weights is None else weights[kept]
        rows = item(members[kept], sizes.cumsum(0) - sizes, per_sample_weights=weights)
        return rows.view(*ids.shape, DIM)

    def forward(self, form, ids, bags):
        user = self.embeddings()[0]
        item = functools.partial(self.item, bags=bags)
        if form == "broadcast":
            return user(ids[:1]) + self.position.unsqueeze(0)
        if form == "sum":
            return user(ids) + item(ids.flip(1))
        if form == "twice":
            return self.head(item(ids[0]) * item(ids[1]))
        return self.head(user(ids).tanh())


class Program:
    """Every rank draws the same program. The reference runs the batches of all ranks."""

    def __init__(self, group, seed):
        self.group = group
        self.seed = seed
        self.draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.kind = group.device.partition(":")[0]
        starts = torch.randn(2, ROWS, DIM, generator=self.generator).to(group.device)
        paddings = [self.draw.choice([None, 0]), self.draw.choice([None, None, 5])]
        mode = self.draw.choice([None, None, "sum", "sum", "mean", "max"])
        tables = [
            wm.Table.from_array(start, **self.draw.choice(placements(group))) for start in starts
        ]
        user = wm.torch.Embedding.from_table(tables[0], padding_idx=paddings[0])
        if mode is None:
            item = wm.torch.Embedding.from_table(tables[1], padding_idx=paddings[1])
        else:
            item = wm.torch.EmbeddingBag.from_table(tables[1], mode, padding_idx=paddings[1])
        self.ours = Model(user, item, mode)
        self.dense = Model(*map(Dense, starts, paddings, [None, mode]), mode).to(group.device)
        self.ours.to(group.device)

        self.method = self.draw.choice(["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
        self.settings = {
            "weight_decay": self.draw.choice([0, 0.1]),
            "average": self.draw.random() < 0.5,
        }
        self.settings |= {} if self.method == "SGD" else {"eps": EPS}
        self.optimizer = getattr(wm.torch, self.method)(self.ours, lr=0.05, **self.settings)
        self.scaler = torch.amp.GradScaler(
            self.kind, 4.0, growth_interval=2, enabled=self.draw.random() < 0.4
        )
        self.scaler.scale(torch.ones((), device=self.kind))
        self.buffers = {}

    def buffer(self, model, values):
        """`values`, in the memory that the last ones of their shape had."""
        key = (model, values.shape, values.dtype)
        return self.buffers.setdefault(key, torch.empty_like(values, device=self.kind)).copy_(
            values
        )

    def batch(self, poisoned=False):
        form = self.draw.choice(["broadcast", "sum", "twice", "head"])
        bags = Bags(self.draw.random() < 0.5, self.draw.choice([None, "fixed", "trained"]))
        autocast = self.draw.random() < 0.3
        passes = self.draw.choice([1, 1, 2])
        frozen_midway = self.draw.choice(LEVELS) if self.draw.random() < 0.1 else None
        ids = torch.randint(ROWS, (self.group.size, 2, BATCH), generator=self.generator)
        weights = torch.randn(self.group.size, 2, BATCH, DIM, generator=self.generator)
        weights[self.draw.randrange(self.group.size)] *= torch.nan if poisoned else 1
        for model, ranks in ((self.ours, [self.group.rank]), (self.dense, range(self.group.size))):
            with torch.autocast(self.kind, torch.bfloat16, autocast):
                if model is self.ours:
                    outputs = {
                        rank: model(form, self.buffer(model, ids[rank]), bags) for rank in ranks
                    }
                else:
                    outputs = {rank: model(form, ids[rank].to(self.kind), bags) for rank in ranks}
            if frozen_midway is not None:
                model.get_submodule(frozen_midway).requires_grad_(False)
            for rank, output in outputs.items():
                gradient = (
                    weights[rank].flatten()[: output.numel()].view(output.shape)
                    * self.scaler.get_scale()
                )
                for _ in range(passes * output.requires_grad):
                    given = gradient.to(self.kind, output.dtype, copy=True)
                    # `position` would keep the buffer as its own gradient, and add to it.
                    reuses = model is self.ours and form != "broadcast"
                    output.backward(
                        self.buffer(model, given) if reuses else given, retain_graph=True
                    )

    def bad_batch(self):
        self.batch(poisoned=True)
        if self.scaler.is_enabled():
            self.step()
        else:
            self.ours.zero_grad()
            self.dense.zero_grad()

    def zero_grad(self):
        level = self.draw.choice(LEVELS)
        set_to_none = self.draw.random() < 0.5
        for model in (self.ours, self.dense):
            model.get_submodule(level).zero_grad(set_to_none)

    def skip_step(self):
        if self.draw.random() < 0.5:
            self.optimizer.zero_grad()
        else:
            for parameter in self.optimizer.param_groups[0]["params"]:
                parameter.grad.zero_()
        self.dense.towers.zero_grad()

    def freeze(self):
        level = self.draw.choice(LEVELS)
        thawed = self.draw.random() < 0.6
        for model in (self.ours, self.dense):
            model.get_submodule(level).requires_grad_(thawed)

    def halve_gradients(self):
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad.div_(2)
        for each in self.dense.embeddings():
            if each.rows.weight.grad is not None:
                each.rows.weight.grad.div_(2)

    def step(self):
        before = self.scaler.get_scale()
        if self.draw.random() < 0.5:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        finite = all(each.is_finite() for each in self.dense.embeddings())
        assert finite == (self.scaler.get_scale() >= before), f"program {self.seed}"
        scale = 1 / before / (self.group.size if self.settings["average"] else 1)
        for ours, dense in zip(self.ours.embeddings(), self.dense.embeddings(), strict=True):
            if finite:
                dense.step(self.method, 0.05, self.settings["weight_decay"], scale)
            dense.zero_grad()
            rows = ours.table[torch.arange(ROWS)]
            torch.testing.assert_close(
                rows,
                dense.rows.weight.data,
                atol=1e-4,
                rtol=1e-4,
                msg=lambda text: f"program {self.seed}: {text}",
            )
            # Otherwise a last bit could flip a rounding to bfloat16, and grow.
            dense.rows.weight.data.copy_(rows)

    def run(self):
        actions = {self.batch: 10, self.step: 4, self.freeze: 3, self.zero_grad: 2}
        actions |= {self.bad_batch: 1, self.skip_step: 1, self.halve_gradients: 1}
        before = [each.rows.weight.detach().clone() for each in self.dense.embeddings()]
        for action in self.draw.choices(list(actions), actions.values(), k=20):
            action()
        self.step()
        after = [each.rows.weight for each in self.dense.embeddings()]
        return not all(map(torch.equal, before, after))


def run_programs(group, seeds):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*wholemem")
        return sum(Program(group, seed).run() for seed in seeds)


@pytest.mark.parametrize("nodes", ["0", "0011"])
def test_random_programs_train_as_a_dense_embedding(device, nodes):
    seeds = range(PROGRAMS)
    trained = sum(
        run(device, nodes, run_programs, seeds[first : first + 20])[0] for first in seeds[::20]
    )
    assert trained > 0.8 * PROGRAMS
