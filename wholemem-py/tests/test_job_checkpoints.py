"""`wm.torch.save` and `load`: resuming, and what a job may hold."""

import collections
import json
import math
import random
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import Job, assert_same
from ranks import ROOT, on_ranks, python
from torch import nn
from torch.optim import lr_scheduler
from torch_geometric.data import Data

import wholemem as wm
from wholemem.pyg import NeighborLoader

HERE = Path(__file__).parent


@on_ranks("0", "0011")
def test_a_resumed_run_gives_the_same_bits(group, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*wholemem")
        unbroken = Job(group, seed=1, ddp=True)
        unbroken.train(3)
        wm.torch.save(folder, **unbroken.objects, step=3, rank=group.rank)
        unbroken.train(4)
        expected = unbroken.state()

        resumed = Job(group, seed=2, ddp=True)
        assert wm.torch.load(folder, **resumed.objects) == {"step": 3, "rank": group.rank}
        resumed.train(4)
    assert_same(resumed.state(), expected)


@on_ranks("0011")
def test_other_ranks_get_the_states_of_rank_0_and_keep_their_generators(group, folder):
    pair = group.split(group.rank // 2)
    for saver, loader, name in [(group, pair, "fewer"), (pair, group, "more")]:
        saved = Job(saver, seed=1)
        saved.train(2)
        if saver is group or group.rank < 2:
            wm.torch.save(folder / name, **saved.objects, rank=saver.rank)
        expected = [saved.state()]
        torch.distributed.broadcast_object_list(expected)

        loaded = Job(loader, seed=2)
        expected[0]["random"] = loaded.state()["random"]
        assert wm.torch.load(folder / name, **loaded.objects) == {"rank": 0}
        assert_same(loaded.state(), expected[0])


@on_ranks("0011")
def test_a_resume_after_uneven_batches_gives_the_same_bits(group, folder):
    def make(ranks):
        embedding = wm.torch.Embedding(8, 2, seed=0, group=ranks)
        sparse = wm.torch.SGD(embedding, lr=0.5)
        return embedding, {"sparse": sparse, "rate": lr_scheduler.ExponentialLR(sparse, 0.9)}

    def epoch(embedding, objects, batches):
        with embedding.table.group.join():
            for _ in range(batches):
                embedding([group.rank]).sum().backward()
                objects["sparse"].step()
                objects["rate"].step()
        return embedding.table[:]

    unbroken = make(group)
    epoch(*unbroken, 1 + group.rank)
    wm.torch.save(folder, **unbroken[1])
    resumed = make(group.duplicate())
    wm.torch.load(folder, **resumed[1])
    batches = 8 - 2 * group.rank
    assert_same(epoch(*resumed, batches), epoch(*unbroken, batches))

    _, fewer = make(group.split(group.rank // 2))
    wm.torch.load(folder, **fewer)
    assert fewer["rate"].last_epoch == 4


@on_ranks("0011")
def test_replicas_are_stored_once_and_need_no_table(group, folder):
    torch.manual_seed(0)
    model = nn.Linear(1500, 1500).to(group.device)
    nn.init.constant_(model.bias, group.rank)
    wm.torch.save(folder, model=nn.parallel.DataParallel(model), tied=model.weight)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1.1 * model.weight.nbytes

    loaded = nn.Linear(1500, 1500).to(group.device)
    assert_same(wm.torch.load(folder, model=loaded), {"tied": model.weight.detach()})
    assert_same(loaded.state_dict(), model.state_dict())


def test_dense_weights_may_outgrow_a_manifest(group, tmp_path):
    weights = torch.arange(5 << 20, device=group.device)
    wm.torch.save(tmp_path, before=torch.ones(3), weights=weights)
    filled = torch.zeros_like(weights)
    assert wm.torch.load(tmp_path, weights=filled).keys() == {"before"}
    assert torch.equal(filled, weights)


@on_ranks("0011")
def test_wrappers_may_be_on_one_side_only(group, folder):
    def make(seed):
        torch.manual_seed(seed)
        inner = nn.ModuleDict({"module": nn.Linear(2, 2), "rows": wm.torch.Embedding(4, 2)})
        return nn.Sequential(inner, nn.Linear(2, 2)).to(group.device)

    def wrap(model):
        outer = nn.Sequential(torch.compile(model[0], backend="eager"), model[1])
        return torch.compile(nn.parallel.DistributedDataParallel(outer), backend="eager")

    for seed, (on_save, on_load) in enumerate([(wrap, lambda m: m), (lambda m: m, wrap)]):
        saved, loaded = make(seed), make(9)
        wm.torch.save(folder, model=on_save(saved))
        wm.torch.load(folder, model=on_load(loaded))
        assert_same(loaded.state_dict(), saved.state_dict())
        assert_same(wm.Table.load(folder, "model.0.rows")[:], saved[0]["rows"].table[:])
        assert_same(loaded[0]["rows"].table[:], saved[0]["rows"].table[:])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_plain_values_come_back_as_they_were(group, tmp_path):
    matrix = torch.arange(6.0, device=group.device).reshape(2, 3)
    values = {
        "simple": [None, True, 2**100, 0.1, math.inf, -math.inf, "é\udc80", b"\0\xff", b""],
        "nested": {1: (2, [3]), (4, "5"): {6}, "type": frozenset([7]), None: {}},
        "mappings": [collections.Counter([3, 3, 5]), collections.OrderedDict(b=1, a=2)],
        "names": [torch.Size([1, 2]), torch.bfloat16, Path("a/b")],
        "tensors": [
            matrix.bfloat16(),
            matrix.T,
            matrix[:1, 1],
            matrix[1, 1],
            matrix[:0],
            matrix > 2,
            torch.complex(matrix, matrix).conj(),
            matrix[0].expand(2, 3),
            matrix.to_sparse(),
            matrix.to_sparse_csr(),
        ],
        "arrays": [np.float64(0.5), np.bool_(True), np.eye(2, dtype=">f4").T, np.zeros((0, 2))],
        "texts": [np.array(["a", "bc"]), np.array(3), np.str_("")],
        "nothing": None,
    }
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    wm.torch.save(tmp_path, **values, nan=math.nan, image=image)
    loaded = wm.torch.load(tmp_path)
    assert math.isnan(loaded.pop("nan"))
    assert loaded["image"].stride() == image.stride()
    assert_same(loaded, {**values, "image": image})


SCHEDULERS = {
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=1),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=20),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, step_size_up=2),
    "numpy lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: np.cos(step / 9)),
    "restarts": lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 2, 2),
    "swa": lambda each: torch.optim.swa_utils.SWALR(each, 0.5),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_goes_on(group, tmp_path, kind):
    def make():
        optimizers = [wm.torch.Adam(wm.torch.Embedding(2, 2)), torch.optim.Adam([torch.ones(1)])]
        return {"optimizers": optimizers, "rates": [SCHEDULERS[kind](each) for each in optimizers]}

    def advance(objects):
        for _ in range(3):
            for scheduler in objects["rates"]:
                scheduler.step(*[1.0] * (kind == "plateau"))
        groups = [each.param_groups[0] for each in objects["optimizers"]]
        return [(each["lr"], each["betas"]) for each in groups]

    unbroken, resumed = make(), make()
    advance(unbroken)
    wm.torch.save(tmp_path, **unbroken)
    wm.torch.load(tmp_path, **resumed)
    assert advance(resumed) == advance(unbroken)


def test_dense_states_follow_the_names_of_their_parameters(group, tmp_path):
    def make(names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names}).to(group.device)
        return model, torch.optim.Adam(model.parameters())

    model, dense = make("ab")
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    dense.step()
    wm.torch.save(tmp_path, model=model, dense=dense)
    other, other_dense = make("ba")
    wm.torch.load(tmp_path, model=other, dense=other_dense)
    for name, parameter in model.named_parameters():
        assert_same(other_dense.state[other.get_parameter(name)], dense.state[parameter])


def test_lazy_modules_load_whether_or_not_they_have_run(group, tmp_path):
    def make():
        model = nn.ModuleDict({"used": nn.LazyLinear(2), "unused": nn.LazyLinear(2)})
        return {"model": model, "dense": torch.optim.Adam(model.parameters())}

    saved, loaded = make(), make()
    saved["model"]["used"](torch.ones(3)).sum().backward()
    saved["dense"].step()
    wm.torch.save(tmp_path, **saved)
    wm.torch.load(tmp_path, **loaded)
    assert_same(loaded["model"]["used"].state_dict(), saved["model"]["used"].state_dict())
    assert_same(loaded["dense"].state_dict(), saved["dense"].state_dict())
    assert loaded["model"]["unused"].has_uninitialized_params()


def test_frozen_encoded_shared_and_bare_tables(group, tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((4, 8), "float32"))

    def make(seed):
        rows = np.random.default_rng(seed).normal(size=(4, 8)).astype("float32")
        tables = {
            "frozen": wm.Table.from_array(rows),
            "encoded": wm.Table.from_array(rows, encoding="int8"),
            "opened": wm.Table.open(tmp_path / "rows.npy"),
        }
        tables["again"] = tables["frozen"]
        modules = {name: wm.torch.Embedding.from_table(each) for name, each in tables.items()}
        labels = wm.Table.from_array([seed, 7])
        objects = {"model": nn.ModuleDict(modules).requires_grad_(False), "labels": labels}
        return objects, [labels, *tables.values()]

    saved, saved_tables = make(1)
    loaded, loaded_tables = make(2)
    wm.torch.save(tmp_path, **saved)
    wm.torch.load(tmp_path, **loaded)
    assert_same([each[:] for each in loaded_tables], [each[:] for each in saved_tables])
    with pytest.raises(wm.InvalidInputError, match="`rows` is read-only in its files"):
        wm.torch.save(tmp_path, rows=saved["model"]["opened"].table)


def test_a_model_or_an_optimizer_loads_without_the_other(group, tmp_path):
    def make(names):
        model = nn.ModuleDict({name: wm.torch.Embedding(4, 2) for name in names})
        return {"model": model, "sparse": wm.torch.Adagrad(model)}

    saved = make(["user", "item"])
    wm.torch.save(tmp_path, **saved)
    for keyword in saved:
        loaded = make(["item", "user"])
        assert wm.torch.load(tmp_path, **{keyword: loaded[keyword]}) == {}
        for name in ("user", "item"):
            assert_same(loaded["model"][name].table[:], saved["model"][name].table[:])


@on_ranks("0011")
def test_loaders_go_on_within_an_epoch_or_on_other_ranks_after_it(group, folder):
    edges = torch.randint(64, (2, 400), generator=torch.Generator().manual_seed(0))
    data = Data(x=torch.zeros(64, 1), edge_index=edges)

    def make(seed, ranks):
        torch.manual_seed(seed + group.rank)
        return {
            "own": NeighborLoader(data, [2], batch_size=4, shuffle=True),
            "shared": NeighborLoader(data, [2], batch_size=4, shuffle=True, split=ranks),
            "table": wm.Table(1, group=ranks),
        }

    def nodes(batches):
        return [batch.n_id.tolist() for batch in batches]

    unbroken, resumed = make(0, group), make(10, group)
    epochs = {name: iter(unbroken[name]) for name in ("own", "shared")}
    for epoch in epochs.values():
        next(epoch)
    wm.torch.save(folder / "within", **unbroken)
    wm.torch.load(folder / "within", **resumed)
    for name, epoch in epochs.items():
        assert nodes(resumed[name]) == nodes(epoch)
    wm.torch.save(folder / "between", **unbroken)

    fewer = make(20, group.split(group.rank // 2))
    with pytest.raises(wm.InvalidInputError, match="`own` was saved within an epoch"):
        wm.torch.load(folder / "within", **fewer)
    wm.torch.load(folder / "between", **fewer)
    assert fewer["own"].state_dict()["epoch"] == fewer["shared"].state_dict()["epoch"] == 1
    assert fewer["shared"].state_dict()["seed"] == unbroken["shared"].state_dict()["seed"]
    seeds = wm.Table.from_local([fewer["own"].state_dict()["seed"] % 2**62])[:]
    assert seeds[0] != seeds[1]


def test_version_1_still_loads(group, tmp_path):
    """Every later release must read these files of two ranks, so they are never changed."""
    model = nn.ModuleDict({"rows": wm.torch.Embedding(3, 2), "head": nn.Linear(2, 1, bias=False)})
    model["rows"]._sections = {"item": range(1), "user": range(1, 3)}
    sparse = wm.torch.Adagrad(model)
    dense = torch.optim.SGD(model.parameters(), momentum=0.5)
    rest = wm.torch.load(HERE / "job-v1", model=model, sparse=sparse, dense=dense)
    assert rest == {"epoch": 3, "best": (math.inf, {1: b"a"})}
    assert model["rows"].table[:].tolist() == [[3.5, 4.5], [0, 1], [2, 3]]
    assert sparse.param_groups[0]["lr"] == 0.5
    assert model["head"].weight.tolist() == [[0, 0]]
    assert dense.state[model["head"].weight]["momentum_buffer"].tolist() == [[4, 5]]

    wm._native.Checkpoint(group._native, []).save(str(tmp_path), json.dumps({"job": 2}), [])
    with pytest.raises(wm.UnsupportedError, match="version 2"):
        wm.torch.load(tmp_path)


def test_every_kind_of_generator_goes_on(group, tmp_path):
    def make():
        return [
            torch.Generator(group.device),
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        ]

    def draw(generators):
        tensor = torch.rand(1, generator=generators[0], device=group.device)
        return [tensor.item(), *(each.random() for each in generators[1:])]

    unbroken, resumed = make(), make()
    draw(unbroken)
    wm.torch.save(tmp_path, generators=unbroken)
    wm.torch.load(tmp_path, generators=resumed)
    assert draw(resumed) == draw(unbroken)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_manuals_lightning_recipe_resumes_with_the_same_bits(device, ranks, tmp_path):
    pytest.importorskip("lightning")
    if device == "cuda" and ranks > torch.cuda.device_count():
        pytest.skip("Lightning needs a GPU for each rank")
    page = (ROOT / "docs" / "checkpoints.md").read_text()
    (tmp_path / "recipe.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    program = shutil.copy(HERE / "lightning_program.py", tmp_path)
    output = python(program, device, ranks, ranks=ranks, cwd=tmp_path)
    assert output.count("stopped") == output.count("the same bits") == ranks
