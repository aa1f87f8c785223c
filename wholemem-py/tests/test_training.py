"""Embeddings and optimizers beside torch."""

import json

import numpy as np
import pytest
import torch
from ranks import SHARED, needs_shared, on_ranks, placements, run

import wholemem as wm

CASES = SHARED / "wholegraph-checkpoints"


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
def test_it_trains_as_torch_does_when_every_row_is_used(group, name):
    ours = wm.torch.Embedding(6, 4)
    theirs = torch.nn.Embedding.from_pretrained(ours.table[torch.arange(6)], freeze=False)
    ids = torch.tensor([[0, 1, 2], [3, 4, 5]], device=group.device)
    for module, optimizer in (
        (ours, getattr(wm.torch, name)(ours, lr=0.1, weight_decay=0.1)),
        (theirs, getattr(torch.optim, name)(theirs.parameters(), lr=0.1, weight_decay=0.1)),
    ):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            module(ids).sum().backward()
            optimizer.zero_grad()
            with torch.no_grad():
                assert not module(ids).requires_grad
            (module(ids).sin().sum() + module(ids[0]).square().sum()).backward()
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(ours.table[torch.arange(6)], theirs.weight.detach())


def test_padding_groups_and_freezing(group):
    model = torch.nn.ModuleList(
        [wm.torch.Embedding(3, 2, padding_idx=-1), wm.torch.Embedding(3, 2)]
    )
    optimizer = wm.torch.SGD([{"params": [model[0]], "lr": 2.0}, {"params": model[1]}], lr=1.0)
    model[1].requires_grad_(False)
    before = [each.table[:] for each in model]
    sum(each([0, 2]).sum() for each in model).backward()
    optimizer.step()
    np.testing.assert_allclose(model[0].table[:], [before[0][0] - 2, before[0][1], [0, 0]])
    np.testing.assert_array_equal(model[1].table[:], before[1])
    with pytest.raises(ValueError, match="not parameters"):
        wm.torch.SGD(torch.nn.Linear(1, 1).parameters())


def random_start(group):
    torch.manual_seed(5 + group.rank)
    return wm.torch.Embedding(1000, 8, layout="hierarchy").table[:]


def test_the_start_depends_on_the_seed_alone(device, group):
    alone = random_start(group)
    assert abs(alone.mean()) < 0.05 and abs(alone.std() - 1) < 0.05
    np.testing.assert_array_equal(run(device, "0011", random_start)[3], alone)


@on_ranks("0011")
def test_ddp_with_autocast_and_a_scaler_equals_one_process(group, folder):
    kind = group.device.partition(":")[0]

    def train(model, forward, optimizers, ranks):
        scaler = torch.amp.GradScaler(kind, init_scale=64.0)
        for number in range(4):
            for rank in ranks:
                with torch.autocast(kind, torch.bfloat16):
                    loss = (
                        forward(torch.tensor([rank, number, 7], device=kind))
                        .float()
                        .square()
                        .mean()
                    )
                scaler.scale(
                    loss / len(ranks) * (np.inf if (number, rank) == (1, 2) else 1)
                ).backward()
            if number == 2:
                scaler.unscale_(optimizers[0])
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        assert scaler.get_scale() == 32
        return model[0](torch.arange(8, device=kind)).detach()

    def model_of(embedding):
        torch.manual_seed(0)
        return torch.nn.Sequential(embedding, torch.nn.Linear(4, 2)).to(group.device)

    ours = model_of(wm.torch.Embedding(8, 4, layout="hierarchy"))
    plain = model_of(
        torch.nn.Embedding.from_pretrained(ours[0].table[torch.arange(8)], freeze=False)
    )
    optimizers = [wm.torch.SGD(ours, 0.1, average=True), torch.optim.SGD(ours.parameters(), 0.1)]
    found = train(ours, torch.nn.parallel.DistributedDataParallel(ours), optimizers, [group.rank])
    expected = train(plain, plain, [torch.optim.SGD(plain.parameters(), 0.1)], range(group.size))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@on_ranks("00")
def test_an_overflow_in_one_ranks_rows_skips_the_step_everywhere(group, folder):
    embedding = wm.torch.Embedding.from_table(wm.Table((2, 2)))
    optimizer = wm.torch.SGD(embedding, 1.0)
    scaler = torch.amp.GradScaler(group.device.partition(":")[0], 8.0)
    for factor in (np.inf if group.rank else 1, 1):
        scaler.scale(embedding([group.rank]).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4 and (embedding.table[:] == -1).all()


@on_ranks("0011")
def test_a_step_includes_tables_that_a_rank_did_not_use(group, folder):
    tables = [
        wm.Table((2, 2), layout="chunked", group=group.split(group.rank // 2)) for _ in range(2)
    ]
    embeddings = [wm.torch.Embedding.from_table(table) for table in tables]
    optimizer = wm.torch.SGD(embeddings, 1.0)
    embeddings[group.rank % 2]([1]).sum().backward()
    optimizer.step()
    assert [table[:].tolist() for table in tables] == [[[0, 0], [-1, -1]]] * 2


def repeat_wholegraph(group):
    initial, ids, gradients = (
        np.load(CASES / f"{name}.npy") for name in ("initial", "ids", "grads")
    )
    described = json.loads((CASES / "cases.json").read_text())
    mine = slice(group.rank, None, group.size)
    for name, case in described["cases"].items():
        given = dict(case["params"])
        kind = {"sgd": "SGD", "adam": "Adam", "adagrad": "Adagrad", "rmsprop": "RMSprop"}[
            case["optimizer"]
        ]
        kind += "W" * bool(given.pop("adam_w", False))
        given |= {"betas": (given.pop("beta1"), 0.999)} if "beta1" in given else {}
        given |= {} if kind == "SGD" else {"eps": 1e-8}
        for settings in placements(group):
            embedding = wm.torch.Embedding.from_table(wm.Table.from_array(initial, **settings))
            optimizer = getattr(wm.torch, kind)(embedding, described["lr"], **given)
            for step_ids, step_gradients in zip(ids[:, mine], gradients[:, mine], strict=True):
                embedding(step_ids).backward(torch.tensor(step_gradients, device=group.device))
                optimizer.step()
            for state, table in {
                "embedding_tensor": embedding.table,
                **optimizer.states(embedding),
            }.items():
                saved = np.concatenate(
                    [np.fromfile(CASES / f"{name}_{state}_part_{i}_of_3", "f4") for i in range(3)]
                )
                # Sums of squares pass 64, where two steps of float32 are more than 1e-5.
                np.testing.assert_allclose(
                    table[:].ravel(), saved, rtol=2e-7, atol=1e-5, err_msg=f"{name} {state}"
                )
    return len(described["cases"])


@needs_shared(CASES, "WholeGraph's checkpoints")
@pytest.mark.parametrize("nodes", ["0", "000", "0011"])
def test_wholegraphs_checkpoints_are_reproduced(device, nodes):
    assert run(device, nodes, repeat_wholegraph) == [9] * len(nodes)
