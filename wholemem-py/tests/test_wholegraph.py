"""The stand-in for pylibwholegraph, and beside the real one where that is installed."""

import argparse
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from ranks import Pool, on_ranks, only_gpu, placements, python

import wholemem as wm
import wholemem.wholegraph as wgth

PROGRAM = Path(__file__).with_name("wholegraph_program.py")
X = torch.arange(44.0).reshape(11, 4)


def results(side, folder, ranks, **keywords):
    python(PROGRAM, side, folder, ranks=ranks, **keywords)
    return [torch.load(folder / f"{side}.{rank}") for rank in range(ranks)]


def test_a_program_runs_unchanged_on_cpus(tmp_path):
    (found, _) = results("ours", tmp_path, 2, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    torch.manual_seed(0)
    assert torch.equal(found["chunked_cuda"], torch.randn(101, 12).half())
    assert (
        torch.equal(found["adam m loaded"], found["adam m trained"])
        and found["adam m loaded"].any()
    )


@only_gpu
@pytest.mark.skipif(
    not importlib.util.find_spec("libwholegraph"), reason="WholeGraph is not installed"
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_wholegraph_gives_the_same_and_each_loads_the_other(device, tmp_path, ranks):
    results("ours", tmp_path, ranks)
    theirs = results("theirs", tmp_path, ranks)
    torch.testing.assert_close(results("ours", tmp_path, ranks), theirs, atol=1e-5, rtol=1e-5)


@on_ranks("000")
def test_views_windows_and_one_sided_scatters(group, folder):
    comm = wgth.get_global_communicator()
    for location in ("cuda", "cpu"):
        tensor = wgth.create_wholememory_tensor(
            comm, "continuous", location, [torch.tensor(11), 4], X.dtype, None
        )
        if group.rank == 1:
            tensor.scatter(X, torch.arange(11, device=group.device))
        comm.barrier()
        assert torch.equal(tensor.get_global_tensor()[0].cpu(), X)
        shards, firsts = tensor.get_all_chunked_tensor(host_view=location == "cpu")
        assert torch.equal(torch.cat(shards).cpu(), X) and firsts == [0, 4, 8]
        window = tensor.get_sub_tensor([3, 1], [-1, 3])
        assert window.shape == (8, 2) and window.gather(torch.tensor([0, -1])).tolist() == [
            [13, 14],
            [0, 0],
        ]
        local, first = window.get_local_tensor()
        assert torch.equal(local.cpu(), X[3:, 1:3][first : first + len(local)])
        tensor.local_to_file(wgth.get_part_file_name(folder / "x", group.rank, 3))
        comm.barrier()
        files = wgth.get_part_file_list(folder / "x", 3)
        flat = wgth.create_wholememory_tensor_from_filelist(
            comm, "chunked", location, files, X.dtype, 0
        )
        assert flat.gather(torch.tensor([43, 2])).tolist() == [43, 2]


@on_ranks("0011")
def test_nodes_caches_and_the_older_forms(group, folder):
    comm = wgth.get_global_communicator()
    assert [comm.support_type_location(kind, "cuda") for kind in ("chunked", "hierarchy")] == [
        False,
        True,
    ]
    with pytest.raises(wm.UnsupportedError, match=r"island|node"):
        wgth.create_embedding(comm, "chunked", "cpu", X.dtype, [11, 4])
    assert wgth.get_local_node_communicator().get_rank() == group.rank % 2
    assert wgth.create_group_communicator(2, 2).get_rank() == group.rank // 2
    assert (wgth.split_communicator(comm, group.rank - 1) is None) == (group.rank == 0)
    for refused in (lambda: wgth.HomoGNNModel(), lambda: wgth.get_global_communicator("nvshmem")):
        with pytest.raises(NotImplementedError, match="leaves out"):
            refused()

    if group.rank == 0:
        pd.DataFrame(X.numpy(), columns=list("abcd")).to_parquet(folder / "x")
    comm.barrier()
    optimizer = wgth.create_wholememory_optimizer("sgd", {})
    optimizer.lr = 0.5
    cache = wgth.create_builtin_cache_policy("local_node", "distributed", "cpu", "readwrite", 0.5)
    embedding = wgth.create_embedding_from_filelist(
        comm, "distributed", "cpu", str(folder / "x"), X.dtype,
        cache_policy=cache, round_robin_size=2, file_format="parquet", optimizer=optimizer,
    )  # fmt: skip
    ids = torch.arange(11, device=group.device)
    embedding.add_gradients(ids, torch.ones_like(embedding.gather(ids)))
    optimizer.step(optimizer.lr)
    assert torch.equal(embedding.gather(ids).cpu(), X - 2)


def use_cugraph_pyg(group):
    wgth.install()
    # Their packages import pylibcugraph, for sampling, which the store does not need.
    root = Path(importlib.util.find_spec("cugraph_pyg").origin).parent
    for name, folder in (("cugraph_pyg", root), ("cugraph_pyg.data", root / "data")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    from cugraph_pyg.data.feature_store import FeatureStore
    from cugraph_pyg.tensor import DistEmbedding, DistTensor

    ids = torch.arange(11, device="cuda")
    mine = torch.arange(11)[group.rank :: group.size]
    for kind in (DistTensor, DistEmbedding):
        for location in ("cpu", "cuda"):
            for backend in ("nccl", "vmm"):
                assert torch.equal(
                    kind.from_tensor(X, device=location, backend=backend)[ids].cpu(), X
                )
                table = kind(shape=[11, 4], dtype=X.dtype, device=location, backend=backend)
                table[mine] = X[mine]
                table.get_comm().barrier()
                assert torch.equal(table[ids].cpu(), X)
    store = FeatureStore()
    store["paper", "x", None] = X.tensor_split([0, 5][: group.size - 1])[group.rank]
    store["paper", "y", None] = torch.arange(11).tensor_split(group.size)[group.rank]
    assert torch.equal(store["paper", "x", None][ids].cpu(), X)
    np.testing.assert_array_equal(store["paper", "y", ids].cpu(), range(11))


@only_gpu
@pytest.mark.skipif(
    not importlib.util.find_spec("cugraph_pyg"), reason="cugraph-pyg is not installed"
)
@pytest.mark.parametrize("nodes", ["0", "000"])
def test_cugraph_pygs_stores_run_unchanged(device, nodes):
    with Pool(device, nodes, backend="nccl") as pool:
        pool.run(use_cugraph_pyg)


@only_gpu
@pytest.mark.skipif(
    not importlib.util.find_spec("cugraph_pyg"), reason="cugraph-pyg is not installed"
)
@pytest.mark.parametrize(
    ("module", "count"),
    [
        ("tensor/test_dist_tensor_mg.py", 17),
        ("tensor/test_dist_matrix_mg.py", 2),
        ("data/test_feature_store.py", 19),
        ("data/test_feature_store_mg.py", 9),
        ("data/test_graph_store.py", 8),
        ("data/test_graph_store_mg.py", 2),
    ],
)
def test_cugraph_pygs_own_store_tests_pass(device, tmp_path, module, count):
    """They all use one port, and only a module's tests share a process group.

    Most of them start processes.
    """
    tests = Path(importlib.util.find_spec("cugraph_pyg").origin).with_name("tests")
    path = os.pathsep.join(
        [str(PROGRAM.with_name("cugraph_site")), os.environ.get("PYTHONPATH", "")]
    )
    command = "-m", "pytest", "-q", "-p", "no:cacheprovider", tests / module
    output = python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, timeout=600)
    assert int(re.search(r"(\d+) passed", output)[1]) == count


def test_the_bindings_finalize_leaves_torchs_group_alone(tmp_path):
    program = f"""
import torch, torch.distributed as dist, wholemem.wholegraph
wholemem.wholegraph.install()
import pylibwholegraph.torch as wgth
from pylibwholegraph.binding.wholememory_binding import finalize
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
for _ in range(2):
    comm = wgth.get_global_communicator()
    wgth.create_embedding(comm, "chunked", "cpu", torch.float32, [4, 2]).gather(torch.tensor([3]))
    finalize()
dist.destroy_process_group()
print("ended")
"""
    assert python("-c", program) == "ended\n"


EVERY_NAME = """
import ast, importlib, sys, pathlib, wholemem.wholegraph
wholemem.wholegraph.install()
root = pathlib.Path(sys.argv[1])
for path in [*root.glob("torch/*.py"), *root.glob("utils/*.py")]:
    name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
    ours = importlib.import_module(name)
    for node in ast.parse(path.read_text()).body:
        imported = isinstance(node, ast.ImportFrom) and path.stem == "__init__"
        for each in node.names if imported else [node]:
            if not getattr(each, "name", "_").startswith("_"):
                found = getattr(ours, each.name)
                for method in each.body if isinstance(found, type) and not imported else ():
                    if not getattr(method, "name", "_").startswith("_"):
                        getattr(found, method.name)
                print(each.name)
"""


@pytest.mark.skipif(
    not importlib.util.find_spec("pylibwholegraph"), reason="WholeGraph is not installed"
)
def test_every_public_name_of_wholegraphs_is_there():
    root = Path(importlib.util.find_spec("pylibwholegraph").origin).parent
    assert len(python("-c", EVERY_NAME, root).split()) > 150


def test_the_helpers_of_wholegraphs_examples(tmp_path):
    parser = argparse.ArgumentParser()
    for name in dir(wgth):
        if name.startswith("add_"):
            getattr(wgth, name)(parser)
    args = parser.parse_args(["-e", "3", "--train-embedding", "-n", "5"])
    assert (args.epochs, args.batchsize, args.train_embedding, args.cache_type) == (
        3,
        1024,
        True,
        "none",
    )
    assert wgth.common_options.parse_max_neighbors(args.layernum, args.neighbors) == [5, 5, 5]

    splits = {
        f"{name}_{key}": np.arange(9)
        for name in ("train", "valid", "test")
        for key in ("idx", "label")
    }
    train, valid, _ = wgth.create_node_classification_datasets(splits)
    shares = [
        wgth.get_train_dataloader(train, 9, replica_id=rank, num_replicas=2) for rank in range(2)
    ]
    assert len({int(node) for share in shares for ids, _ in share for node in ids}) == 8
    assert [ids.tolist() for ids, _ in wgth.get_valid_test_dataloader(valid, 5)] == [
        [0, 1, 2, 3, 4],
        [5, 6, 7, 8],
    ]

    utils = wgth.utils
    assert (
        utils.wholememory_dtype_to_torch_dtype(utils.torch_dtype_to_wholememory_dtype(torch.half))
        is torch.half
    )
    (tmp_path / "x").write_bytes(b"abc")
    assert utils.get_file_size(tmp_path / "x") == 3 and not wgth.is_rmm_enabled()
    with pytest.raises(NotImplementedError, match="RMM"):
        wgth.set_rmm_enabled(True)
    with pytest.raises(NotImplementedError, match="example models"):
        wgth.HomoGNNModel()


@on_ranks("00", "0011")
def test_sub_tensors_keep_to_their_window(group, folder):
    comm = wgth.get_global_communicator()
    ids = torch.arange(11, device=group.device)
    assert comm.get_clique_info()[0] == 0
    for settings in placements(group):
        location = {"host": "cpu", "device": "cuda"}[settings["location"]]
        embedding = wgth.create_embedding(
            comm,
            settings["layout"],
            location,
            X.dtype,
            [11, 4],
            round_robin_size=2 * (location == "cpu"),
        )
        tensor = embedding.get_embedding_tensor()
        top = tensor.get_sub_tensor([2, 0], [5, 4])
        with pytest.raises(IndexError, match=r"id 3 .* 3 rows"):
            top.gather(ids[3:4])
        with pytest.raises(IndexError, match=r"id 3 .* 3 rows"):
            top.scatter(X[:1], ids[3:4])
        column = tensor.get_sub_tensor([0, group.rank], [-1, group.rank + 1])
        for number in range(5):
            column.scatter(X[:, group.rank : group.rank + 1] + number, ids)
        comm.barrier()
        assert torch.equal(tensor.gather(ids).cpu(), (X + 4) * (torch.arange(4) < group.size))


@on_ranks("0011")
def test_a_cache_takes_wholegraphs_memory_and_is_never_stale(group, folder):
    comm = wgth.get_global_communicator()
    ids = torch.arange(11, device=group.device)
    # The share of the rows that one island holds. An island is a node under hierarchy, and a rank
    # under distributed.
    for kind, memory_type, ratio in [
        ("all_devices", "hierarchy", 0.4),
        ("all_devices", "distributed", 0.2),
        ("local_node", "hierarchy", 0.8),
        ("local_node", "distributed", 0.4),
    ]:
        holders = comm if kind == "all_devices" else wgth.get_local_node_communicator()
        builtin = wgth.create_builtin_cache_policy(kind, memory_type, "cpu", "readonly", 0.8)
        for policy in (builtin, wgth.create_wholememory_cache_policy(holders, ratio=0.8)):
            assert policy._cache_for(comm.group, memory_type).ratio == pytest.approx(ratio)

    embedding = wgth.create_embedding(
        comm, "distributed", "cpu", X.dtype, [11, 4], cache_policy=builtin
    )
    view, _ = embedding.get_embedding_tensor().get_local_tensor()
    view.fill_(1)
    comm.barrier()
    assert (embedding.gather(ids) == 1).all()
    with pytest.raises(wm.UnsupportedError, match="drop_all_cache"):
        view[:] = 2
    embedding.drop_all_cache()
    view[:] = 2
    comm.barrier()
    assert (embedding.gather(ids) == 2).all()


@on_ranks("0")
def test_gradients_are_copied_and_a_refused_load_changes_nothing(group, folder):
    embedding = wgth.create_embedding(
        wgth.get_global_communicator(), "chunked", "cuda", X.dtype, [4, 1]
    )
    optimizer = wgth.create_wholememory_optimizer(embedding, "adagrad", {})
    embedding.save(f"{folder}/old")
    model = torch.nn.Sequential(wgth.WholeMemoryEmbeddingModule(embedding))
    rows = model(ids := torch.tensor([0], device=group.device))
    rows.backward(gradient := torch.ones_like(rows))
    for words, habit in {
        "keeps its gradients": model.zero_grad,
        "not frozen": lambda: model.requires_grad_(False),
        "not in `state_dict`": model.state_dict,
    }.items():
        with pytest.warns(match=words):
            habit()
    embedding.add_gradients(ids.fill_(2), gradient.fill_(-1))
    ids.fill_(3)
    optimizer.step(1.0)
    (folder / "old_state_sum_part_0_of_1").unlink()
    with pytest.raises(wm.FileError, match="state_sum"):
        embedding.load(f"{folder}/old")
    assert embedding.gather(torch.arange(4)).flatten().tolist() == [-1, 0, 1, 0]
