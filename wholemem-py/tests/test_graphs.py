"""Graphs from Python: the arguments, the arrays, PyG's layout, files and failures."""

import gzip
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.typing
from ranks import SHARED, needs_shared, on_ranks, only_gpu, placements, resident_mib, run
from safetensors.numpy import save_file
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader

import wholemem as wm

GITHUB = SHARED / "data" / "github_edges.csv"
RATES = ("user", "rates", "item")
RATED_BY = ("item", "rated_by", "user")

needs_pyg_sampler = pytest.mark.skipif(
    not (torch_geometric.typing.WITH_PYG_LIB or torch_geometric.typing.WITH_TORCH_SPARSE),
    reason="PyG's NeighborLoader needs pyg-lib or torch-sparse",
)


def edges_of(nodes, count, seed=0):
    return torch.from_numpy(nodes * np.random.default_rng(seed).random((2, count)) ** 2).long()


def as_lists(sample):
    arrays = sample.nodes, sample.edge_index, sample.edge_ids
    return [array.tolist() for array in arrays], sample.nodes_per_hop, sample.edges_per_hop


def test_the_arrays_follow_the_seeds(group):
    edges = edges_of(50, 400)
    graph = wm.Graph.from_edges(edges)
    sample = graph.sample(torch.tensor([3, 9]), [4, 2], seed=1)
    assert sample.batch is None and (graph.num_nodes, graph.num_edges) == (50, 400)
    for array in (sample.nodes, sample.edge_index, sample.edge_ids):
        assert array.dtype == torch.int64 and array.is_contiguous()
        assert array.device == torch.device(group.device)
    assert torch.equal(sample.nodes[sample.edge_index].cpu(), edges[:, sample.edge_ids.cpu()])
    assert (graph.degrees() == np.bincount(edges[1], minlength=50)).all()

    mask = torch.zeros(50, dtype=torch.bool).index_fill(0, torch.tensor([3, 9]), True)
    strided = torch.tensor([3, 0, 9], dtype=torch.int32, device=group.device)[::2]
    for seeds in ([3, 9], np.array([3, 9], np.uint16), range(3, 10, 6), mask, strided):
        other = graph.sample(seeds, np.array([4, 2]), seed=np.int64(1))
        assert isinstance(other.nodes, torch.Tensor) == isinstance(seeds, torch.Tensor)
        assert as_lists(other) == as_lists(sample)
    for given in (
        edges.numpy().astype(np.uint32),
        edges.tolist(),
        (edges[0], edges[1].int()),
        edges.T.contiguous().T.to(group.device),
        EdgeIndex(edges),
    ):
        assert as_lists(wm.Graph.from_edges(given).sample([3, 9], [4, 2], 1)) == as_lists(sample)
    assert graph.sample([], [4]).edge_index.shape == (2, 0)
    assert graph.sample_many([], [4]) == []


def test_seeds_and_batch_numbers_decide_the_draws(group):
    graph = wm.Graph.from_edges(edges_of(50, 4000))

    def draw(**keywords):
        return as_lists(graph.sample([3, 9], [4, 2], **keywords))

    assert draw() != draw() and draw(seed=1) != draw(seed=2)
    random.seed(5)
    first = draw()
    random.seed(5)
    assert draw() == first
    many = graph.sample_many([[3, 9]] * 3, [4, 2], seed=1, batch_number=7)
    assert [as_lists(each) for each in many] == [draw(seed=1, batch_number=n) for n in (7, 8, 9)]
    assert as_lists(many[0]) != as_lists(many[1])


def test_times_weights_and_hidden_edges_take_effect(group):
    edges = [[1, 2, 3, 4], [0, 0, 0, 0]]
    timed = wm.Graph.from_edges(edges, times=[30, 10, 20, 40])
    sample = timed.sample([0, 0], [2], seed_times=[35, 10], temporal="last")
    assert sample.edge_ids.tolist() == [2, 0, 1] and sample.batch.tolist() == [0, 1, 0, 0, 1]
    by_node = wm.Graph.from_edges(edges, node_times=torch.tensor([2, 1, 2, 3, 4]))
    assert by_node.sample([0], [-1], temporal="uniform").edge_ids.tolist() == [0, 1]
    weights = torch.tensor([[0.0], [1.0], [0.0], [2.0]], requires_grad=True)
    weighted = wm.Graph.from_csc([0, 4, 4, 4, 4, 4], edges[0], weights=weights)
    assert weighted.sample([0], [3]).edge_ids.tolist() == [1, 3]
    assert len(weighted.sample([0], [3], weighted=False).edge_ids) == 3
    many = weighted.sample_many([[0], [0]], [3], hide=[[], [[2], [0]]])
    assert [each.edge_ids.tolist() for each in many] == [[1, 3], [3]]


@needs_pyg_sampler
def test_all_neighbours_come_as_pygs_loader_gives_them(group):
    edges = edges_of(300, 900)
    edges = edges[:, edges[1].argsort(stable=True)]
    seeds = torch.tensor([250, 40, 299])
    sample = wm.Graph.from_edges(edges, 300).sample(seeds, [-1, -1])
    data = Data(edge_index=edges, num_nodes=300)
    (batch,) = NeighborLoader(data, [-1, -1], seeds, batch_size=3, is_sorted=True)
    expected = [batch.n_id.tolist(), batch.edge_index.tolist(), batch.e_id.tolist()]
    assert as_lists(sample)[0] == expected

    data = HeteroData()
    data["user"].num_nodes = data["item"].num_nodes = 300
    data[RATES].edge_index = edges
    data[RATED_BY].edge_index = edges.flip(0)
    sample = wm.Graph.from_edges(data.edge_index_dict, data.num_nodes_dict).sample(
        {"item": seeds}, {RATES: [-1, -1], RATED_BY: [-1, -1]}
    )
    (batch,) = NeighborLoader(data, [-1, -1], ("item", seeds), batch_size=3)
    for name in ("user", "item"):
        assert sorted(sample.nodes[name].tolist()) == sorted(batch[name].n_id.tolist())
    for name in (RATES, RATED_BY):
        assert sorted(sample.edge_ids[name].tolist()) == sorted(batch[name].e_id.tolist())


def typed_sample(group, folder):
    edges = [(RATES, edges_of(40, 500)), (RATED_BY, edges_of(40, 500, 1))]
    counts = {"user": 40, "tag": 3, "item": 40}
    graph = wm.Graph.from_edges(dict(edges[:: -1 if group.rank % 2 else 1]), counts)
    assert graph.num_nodes == counts
    assert graph.num_edges == {RATED_BY: 500, RATES: 500}
    assert graph.degrees()[RATES].sum() == 500
    sample = graph.sample({"user": [1, 2], "item": [5]}, [3, 3], seed=11, disjoint=True)
    assert sample.nodes_per_hop["tag"] == [0, 0, 0] and sample.batch["item"][0] == 2
    return [{name: array.tolist() for name, array in sample.edge_ids.items()}]


def test_fresh_processes_give_a_typed_graph_the_same_sample(device, tmp_path):

    alone = run("cpu", "0", typed_sample, tmp_path)
    assert run(device, "0011", typed_sample, tmp_path) == alone * 4


@on_ranks("0011")
def test_parts_give_the_graph_of_the_whole_on_every_layout(group, folder):
    edges = edges_of(200, 3000)
    weights = torch.rand(3000, generator=torch.Generator().manual_seed(0))
    alone = wm.Graph.from_edges(edges, weights=weights, group=group.split(group.rank))
    seeds = torch.arange(10 * group.rank)
    expected = as_lists(alone.sample(seeds, [5, -1], seed=3))
    cuts = [0, 0, 100, 2990, 3000]
    part = slice(*cuts[group.rank : group.rank + 2])
    for settings in placements(group):
        graph = wm.Graph.from_edges(edges[:, part], weights=weights[part], local=True, **settings)
        assert as_lists(graph.sample(seeds, [5, -1], seed=3)) == expected
    graph.save(folder)
    node = group.split(group.rank // 2)
    assert as_lists(wm.Graph.load(folder, group=node).sample(seeds, [5, -1], seed=3)) == expected


@on_ranks("0011")
def test_one_ranks_failure_reaches_all_and_the_group_goes_on(group, folder):
    graph = wm.Graph.from_edges(edges_of(200, 3000))
    faulty = group.rank == 2
    expected = as_lists(graph.sample([5], [3, 3], seed=0))
    for bad, kind, words in (
        ({"seeds": [200]}, wm.OutOfRangeError, "seed 200"),
        ({"seeds": [0.5]}, wm.InvalidInputError, "integers"),
        ({"num_neighbors": 5}, wm.InvalidInputError, "each hop"),
        ({"num_neighbors": [4]}, wm.MismatchError, "fan-out"),
        ({"method": "fast"}, wm.InvalidInputError, "labor"),
        ({"disjiont": True}, wm.InvalidInputError, "disjiont"),
        ({"hide": [[1, 2, 3]]}, wm.InvalidInputError, "two rows"),
    ):
        with pytest.raises(kind, match=words):
            graph.sample(**{"seeds": [5], "num_neighbors": [3], **(bad if faulty else {})})
    with pytest.raises(wm.MismatchError, match="local"):
        wm.Graph.from_edges([[group.rank], [0]])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        if faulty:
            patch.setattr(np, "empty", lambda *_: (_ for _ in ()).throw(MemoryError("full")))
        graph.sample([5], [3])
    with group.join():
        for _ in range(group.rank):
            assert as_lists(graph.sample([5], [3, 3], seed=0)) == expected


def test_bad_arguments_are_named(group):
    edges = edges_of(9, 5)
    for build, words in (
        (lambda: wm.Graph(), "from_edges"),
        (lambda: wm.Graph.from_edges(edges.T), "transpose"),
        (lambda: wm.Graph.from_edges(edges.float()), "integers"),
        (lambda: wm.Graph.from_edges(edges, times=torch.rand(5)), "times must be integers"),
        (lambda: wm.Graph.from_edges(edges, weights=torch.rand(5, 2)), "one dimension"),
        (lambda: wm.Graph.from_edges(edges, weights=[1, 2, np.nan, 1, 1]), "edge 2.*NaN"),
        (lambda: wm.Graph.from_edges(edges, cache=wm.Cache()), "no setting 'cache'"),
        (lambda: wm.Graph.from_edges({RATES: edges}, weights=torch.rand(5)), "by type"),
        (lambda: wm.Graph.from_edges({"rates": edges}), "tuple"),
        (lambda: wm.Graph.from_edges({RATES: edges}).sample([0], [1]), "name one"),
        (lambda: wm.Graph.from_edges(edges).sample([[0, 1]], [1]), "one dimension"),
        (lambda: wm.Graph.from_edges(edges).sample_many([0, 1], [1]), "one dimension"),
        (lambda: wm.Graph.from_files("x.csv", weights=torch.rand(5)), "name a column"),
        (lambda: wm.Graph.from_files("x.csv", columns={"src", "dst"}), "no order"),
        (lambda: wm.Graph.from_files({RATES: "x"}, columns={RATED_BY: [1, 0]}), "no edges of"),
        (lambda: wm.Graph.from_edges(pd.DataFrame(edges[:, :2].numpy())), "pair of arrays"),
        (lambda: wm.Graph.from_edges(edges).sample([0], [1], replace="no"), "True or False"),
        (lambda: pickle.dumps(wm.Graph.from_edges(edges)), "save"),
    ):
        with pytest.raises(wm.InvalidInputError, match=words):
            build()


@on_ranks("0", "0011")
def test_edge_files_of_every_format(group, folder):
    edges = edges_of(60, 500).numpy()
    frame = pd.DataFrame({"w": np.arange(500) % 3 / 2, "src": edges[0], "dst": edges[1]})
    if group.rank == 0:
        np.save(folder / "rows.npy", edges.T)
        np.save(folder / "edge_index.npy", edges.astype(np.uint32))
        np.save(folder / "square.npy", edges[:, :2])
        np.savez_compressed(folder / "data.npz", edge_index=edges, w=frame.w)
        save_file({"edge_index": edges}, folder / "edges.safetensors")
        edges.T.astype(np.int32).tofile(folder / "edges.bin")
        np.savetxt(folder / "saved.txt", edges.T)
        for part in range(2):
            rows = frame[250 * part : 250 * part + 250]
            rows[["src", "dst"]].to_csv(folder / f"edge{part}.csv.gz", header=False, index=False)
        with gzip.open(folder / "snap.txt.gz", "wt") as file:
            np.savetxt(file, edges.T, "%d", "\t", header="Nodes: 60\nFromNodeId\tToNodeId")
        frame.to_parquet(folder / "edges.parquet")
        frame.to_csv(folder / "frame.csv")
        frame[["dst", "src"]].to_parquet(folder / "reversed.parquet")
        np.save(folder / "floats.npy", edges.astype(np.float32))
    group.barrier()

    def sample_of(graph):
        return as_lists(graph.sample([0, 30, 59], [4, 4], seed=0))

    plain = sample_of(wm.Graph.from_edges(edges))
    for name in ("rows.npy", "edge_index.npy", "*.safetensors", "*.txt", "*.csv.gz", "*.txt.gz"):
        assert sample_of(wm.Graph.from_files(folder / name)) == plain, name
    assert sample_of(wm.Graph.from_files(folder / "edges.bin", raw_dtype="int32")) == plain
    weighted = sample_of(wm.Graph.from_edges(edges, weights=frame.w.to_numpy()))
    ends = ["src", "dst"]
    for name, columns in (("edges.parquet", ends), ("frame.csv", ends), ("data.npz", "edge_index")):
        graph = wm.Graph.from_files(folder / name, columns=columns, weights="w")
        assert sample_of(graph) == weighted, name
    for name, words in (
        ("frame.csv", "3 columns"),
        ("square.npy", "rows or its columns"),
        ("reversed.parquet", "is the target"),
        ("floats.npy", "rounds"),
    ):
        with pytest.raises(wm.InvalidInputError, match=words):
            wm.Graph.from_files(folder / name)
    one_way, both_ways = ("a", "one", "a"), ("a", "both", "a")
    typed = wm.Graph.from_files(
        dict.fromkeys([one_way, both_ways], folder / "rows.npy"), {both_ways: True}
    )
    assert typed.num_edges == {one_way: 500, both_ways: 1000}


@needs_shared(GITHUB, "GitHub's developer graph")
def test_a_real_graph_loads_from_its_file(group):
    graph = wm.Graph.from_files(GITHUB, undirected=True)
    assert (graph.num_nodes, graph.num_edges) == (37_700, 2 * 289_003)
    assert graph.degrees().max() == 9458
    assert graph.sample([graph.degrees().argmax()], [-1]).edges_per_hop == [9458]


def test_ten_thousand_samples_keep_memory_flat(group):
    graph = wm.Graph.from_edges(edges_of(2000, 40_000))
    seeds = torch.arange(64, device=group.device)

    def use(samples):
        for number in range(samples):
            graph.sample(seeds[: 1 + number % 64], [5, -1 if number % 8 == 0 else 3])
        return resident_mib(), wm._native.allocations()

    resident, allocations = use(500)
    resident_later, allocations_later = use(10_000)
    assert resident_later < resident + 20 and allocations_later == allocations


@only_gpu
def test_sampling_follows_torchs_stream(group):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        edges = torch.ones(2, 1000, dtype=torch.int64, device="cuda").cumsum(1).sub(1)
        graph = wm.Graph.from_edges(edges)
        torch.cuda._sleep(200_000_000)
        seeds = edges[0, 500:503] + 1
        assert graph.sample(seeds, [2]).edge_ids.tolist() == [501, 502, 503]
    with (
        pytest.raises(wm.UnsupportedError, match="CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        graph.sample(seeds + 1, [2])
