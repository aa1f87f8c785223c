"""The stand-in for pylibwholegraph, and beside the real one where that is installed."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from ranks import Pool, on_ranks, only_gpu, python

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
    assert torch.equal(found["adam m loaded"], found["adam m trained"]) and found["adam m loaded"].any()


@only_gpu
@pytest.mark.skipif(not importlib.util.find_spec("libwholegraph"), reason="WholeGraph is not installed")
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
        assert window.shape == (8, 2) and window.gather(torch.tensor([0, -1])).tolist() == [[13, 14], [0, 0]]
        local, first = window.get_local_tensor()
        assert torch.equal(local.cpu(), X[3:, 1:3][first : first + len(local)])
        tensor.local_to_file(wgth.get_part_file_name(folder / "x", group.rank, 3))
        comm.barrier()
        files = wgth.get_part_file_list(folder / "x", 3)
        flat = wgth.create_wholememory_tensor_from_filelist(comm, "chunked", location, files, X.dtype, 0)
        assert flat.gather(torch.tensor([43, 2])).tolist() == [43, 2]


@on_ranks("0011")
def test_nodes_caches_and_the_older_forms(group, folder):
    comm = wgth.get_global_communicator()
    assert [comm.support_type_location(kind, "cuda") for kind in ("chunked", "hierarchy")] == [False, True]
    with pytest.raises(wm.UnsupportedError, match=r"island|node"):
        wgth.create_embedding(comm, "chunked", "cpu", X.dtype, [11, 4])
    assert wgth.get_local_node_communicator().get_rank() == group.rank % 2
    assert wgth.create_group_communicator(2, 2).get_rank() == group.rank // 2
    assert (wgth.split_communicator(comm, group.rank - 1) is None) == (group.rank == 0)
    for refused in (lambda: wgth.GraphStructure(), lambda: wgth.get_global_communicator("nvshmem")):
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

    ids, mine = torch.arange(11, device="cuda"), torch.arange(11)[group.rank :: group.size]
    for kind in (DistTensor, DistEmbedding):
        for location in ("cpu", "cuda"):
            for backend in ("nccl", "vmm"):
                assert torch.equal(kind.from_tensor(X, device=location, backend=backend)[ids].cpu(), X)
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
@pytest.mark.skipif(not importlib.util.find_spec("cugraph_pyg"), reason="cugraph-pyg is not installed")
@pytest.mark.parametrize("nodes", ["0", "000"])
def test_cugraph_pygs_stores_run_unchanged(device, nodes):
    with Pool(device, nodes, backend="nccl") as pool:
        pool.run(use_cugraph_pyg)
