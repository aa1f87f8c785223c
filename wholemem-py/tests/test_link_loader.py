"""The link loader."""

import pytest
import torch
import torch_geometric.loader
from loading import (
    CITES,
    WRITES,
    WRITTEN_BY,
    assert_same_epoch,
    epoch,
    needs_pygs_sampler,
    plain_data,
    typed_data,
)
from torch_geometric.sampler import NegativeSampling

import wholemem as wm
from wholemem.pyg import LinkNeighborLoader

pytestmark = pytest.mark.filterwarnings("ignore:Using 'NeighborSampler'")


def only(node, count):
    """Weights that make every negative `node`."""
    return torch.zeros(count).index_fill_(0, torch.tensor(node), 1)


def supervision(batch):
    """All about the batch's links, and its sets of nodes."""
    found = {}
    for store in batch.stores:
        for name, value in store.items():
            if name == "n_id":
                found[store._key, name] = value.sort().values.cpu()
            elif "label" in name or name == "input_id" or name[:4] in ("src_", "dst_"):
                found[store._key, name] = value.cpu()
    return found


@needs_pygs_sampler
def test_with_all_neighbours_and_fixed_negatives_the_batches_are_pygs(group):
    plain = plain_data(edges=500)
    typed = typed_data()
    cases = [
        (plain, None, plain.num_edges, 300),
        (plain, plain.edge_index[:, :70].flip(0), 70, 300),
        (typed, WRITES, typed[WRITES].num_edges, 90),
        (typed, (CITES, typed[CITES].edge_index[:, :70]), 70, 200),
        (typed, (("author", "paper"), None), typed[WRITES].num_edges, 90),
    ]
    for data, links, count, sources in cases:
        targets = 300 if data is plain else 200
        binary = NegativeSampling("binary", 1.5, only(4, sources), only(9, targets))
        labels = torch.arange(count) % 3
        for arguments in (
            {},
            {"edge_label": labels},
            {"neg_sampling": binary},
            {"neg_sampling": binary, "edge_label": labels},
            {"neg_sampling": {"mode": "triplet", "dst_weight": only(9, targets)}},
            {"neg_sampling": NegativeSampling("triplet", 3, dst_weight=only(9, targets))},
        ):
            loaders = (LinkNeighborLoader, torch_geometric.loader.LinkNeighborLoader)
            ours, pygs = (each(data, [-1], links, batch_size=64, **arguments) for each in loaders)
            assert_same_epoch(list(map(supervision, ours)), list(map(supervision, pygs)))


def test_negatives_are_fresh_fair_and_seeded(group):
    data = plain_data()
    weights = torch.arange(300.0) % 3
    negatives = NegativeSampling("binary", 4, dst_weight=weights)
    arguments = {"batch_size": 500, "neg_sampling": negatives, "seed": 3}
    loader = LinkNeighborLoader(data, [2], **arguments)
    first = epoch(loader)
    assert_same_epoch(epoch(LinkNeighborLoader(data, [2], window=2, **arguments)), first)
    drawn = []
    for batch in first + epoch(loader):
        links = batch[None, "n_id"][batch[None, "edge_label_index"]]
        is_true = batch[None, "edge_label"] == 1
        assert torch.equal(links[:, is_true], data.edge_index[:, batch[None, "input_id"]])
        drawn.append(links[:, ~is_true])
    assert len({tuple(each[0, :20].tolist()) for each in drawn}) == len(drawn)
    sources, targets = torch.cat(drawn, 1)
    assert len(sources.unique()) == 300
    shares = (targets % 3).bincount() / len(targets)
    assert shares[0] == 0 and abs(shares[1] - 1 / 3) < 0.02


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_each_timed_link_has_subgraphs_of_its_own_time(group, mode):
    data = typed_data()
    for name in data.node_types:
        data[name].time = torch.randperm(data[name].num_nodes)
    times = torch.randint(40, 200, (data[WRITES].num_edges,))
    arguments = {"time_attr": "time", "neg_sampling": (mode, 2), "batch_size": 50}
    for batch in LinkNeighborLoader(data, [3, 3], WRITES, edge_label_time=times, **arguments):
        batch = batch.cpu()
        own = times[batch[WRITES].input_id]
        count = len(own)
        for name in data.node_types:
            later = slice(count if name != "topic" else 0, None)
            assert (batch[name].time <= own[batch[name].batch])[later].all()
        if mode == "binary":
            assert torch.equal(batch[WRITES].edge_label_time, own.repeat(3))
            sources, targets = batch[WRITES].edge_label_index[:, :count]
        else:
            assert torch.equal(batch["paper"].seed_time, own)
            sources, targets = batch["author"].src_index, batch["paper"].dst_pos_index
            owners = batch["paper"].batch[batch["paper"].dst_neg_index]
            assert torch.equal(owners, torch.arange(count)[:, None].expand(-1, 2))
        links = torch.stack([batch["author"].n_id[sources], batch["paper"].n_id[targets]])
        assert torch.equal(links, data[WRITES].edge_index[:, batch[WRITES].input_id])


def pairs(edges):
    return set(map(tuple, edges.T.tolist()))


def test_supervised_edges_are_hidden_with_their_reverses(group):
    data = plain_data()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    del data.edge_attr
    for hide in (False, True):
        batch = next(
            iter(LinkNeighborLoader(data, [-1], batch_size=40, hide_supervised=hide))
        ).cpu()
        links = data.edge_index[:, :40]
        expected = pairs(data.edge_index[:, torch.isin(data.edge_index[1], links)])
        hidden = pairs(links) | pairs(links.flip(0)) if hide else set()
        assert pairs(batch.n_id[batch.edge_index]) == expected - hidden

    data = typed_data()
    for reverse in (None, WRITTEN_BY, "rev_writes"):
        arguments = {"hide_supervised": True, "reverse_edge_type": reverse, "batch_size": 40}
        for batch in LinkNeighborLoader(data, [-1, 2], WRITES, **arguments):
            links = set(batch[WRITES].input_id.tolist())
            assert batch[WRITES].num_edges and not links & set(batch[WRITES].e_id.tolist())
            assert links & set(batch[WRITTEN_BY].e_id.tolist()) == (set() if reverse else links)


def test_what_cannot_take_effect_is_refused_by_name(group):
    for arguments, words in (
        ({"edge_label_index": None}, "must name an edge type"),
        ({"edge_label_index": ("author", "likes", "film")}, "no edge type"),
        ({"edge_label_index": ("author", "likes", "paper")}, "no edges"),
        ({"edge_label_index": (WRITES, [[90], [0]])}, "row 0 of `edge_label_index` has 90"),
        ({"edge_label_index": (WRITES, torch.zeros(5, 2).long())}, "two rows"),
        ({"edge_label": torch.ones(3)}, "`edge_label`"),
        ({"edge_label_time": torch.ones(3)}, "`time_attr`"),
        ({"neg_sampling": "pairs"}, "`neg_sampling`"),
        ({"neg_sampling": "binary", "neg_sampling_ratio": 2}, "either"),
        ({"neg_sampling": {"mode": "binary", "src_weight": torch.ones(3)}}, "`src_weight`"),
        ({"reverse_edge_type": WRITTEN_BY}, "`hide_supervised=True`"),
        ({"reverse_edge_type": CITES, "hide_supervised": True}, "from 'paper' to 'author'"),
    ):
        with pytest.raises(wm.Error, match=words):
            LinkNeighborLoader(typed_data(), [2], **{"edge_label_index": WRITES, **arguments})
