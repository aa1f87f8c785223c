"""WholeGraph's sampling calls, held to its contract."""

import random

import pytest
import torch
from ranks import on_ranks

import wholemem as wm
import wholemem.wholegraph as wgth

DEGREES = torch.tensor([0, 1, 3, 200, 7, 2, 90, 4])
POINTERS = torch.nn.functional.pad(DEGREES.cumsum(0), (1, 0))
COLUMNS = (torch.arange(int(DEGREES.sum())) * 5 % 8).int()


def tensor_of(values, memory_type):
    comm = wgth.get_global_communicator()
    shape = list(values.shape)
    tensor = wgth.create_wholememory_tensor(comm, memory_type, "cuda", shape, values.dtype, None)
    tensor.table[:] = values
    return tensor


def structures(group):
    for memory_type in ["distributed", "hierarchy"] + ["chunked"] * (len(group.nodes) == 1):
        structure = wgth.GraphStructure()
        structure.set_csr_graph(tensor_of(POINTERS, memory_type), tensor_of(COLUMNS, memory_type))
        weights = (torch.arange(len(COLUMNS)) % 2).float()
        structure.set_edge_attribute("odd", tensor_of(weights, memory_type))
        yield structure


def check_hop(drawn, centres, count):
    offsets, neighbours, own_centres, positions = (each.cpu() for each in drawn)
    assert [each.dtype for each in drawn] == [torch.int32] * 3 + [torch.int64]
    counts = DEGREES[centres].clamp(max=count or 999)
    assert offsets.tolist() == [0, *counts.cumsum(0).tolist()]
    assert torch.equal(own_centres, torch.arange(len(centres)).repeat_interleave(counts).int())
    assert torch.equal(neighbours, COLUMNS[positions])
    by_centre = [each.tolist() for each in positions.split(counts.tolist())]
    for centre, own in zip(centres, by_centre, strict=True):
        whole = list(range(POINTERS[centre], POINTERS[centre + 1]))
        assert len(set(own)) == len(own) and set(own) <= set(whole)
        assert len(own) < len(whole) or own == whole
    return by_centre


@on_ranks("0", "00", "0011")
def test_one_hop(group, folder):
    centres = torch.tensor([3, 0, 3, 2, 6, 1] if group.rank != 1 else [], dtype=torch.int32)
    wanted = {"need_center_local_output": True, "need_edge_output": True}
    for structure in structures(group):
        unweighted = structure.unweighted_sample_without_replacement_one_hop
        weighted = structure.weighted_sample_without_replacement_one_hop
        for count in (0, 3, 100, 500):
            drawn = check_hop(unweighted(centres, count, **wanted), centres, count)
            by_weight = check_hop(weighted("odd", centres, count, **wanted), centres, count)
            if len(centres) and count in (3, 100):
                assert drawn[0] != drawn[2], "a repeated centre is sampled afresh"
                assert all(position % 2 for position in by_weight[0])

        tensors = structure.csr_row_ptr.wmb_tensor, structure.csr_col_ind.wmb_tensor
        by_ops = wgth.wholegraph_ops.unweighted_sample_without_replacement(*tensors, centres, 3, 7)
        assert all(map(torch.equal, by_ops, unweighted(centres, 3, random_seed=7)))
        assert len(by_ops) == 2 and len(unweighted(centres, -1, need_edge_output=True)) == 3
        with pytest.raises(wm.OutOfRangeError, match="centre 8"):
            is_bad = group.rank == 0 or not structure.csr_row_ptr.table._collective
            unweighted(torch.tensor([8 if is_bad else 0]), 3)


@on_ranks("0", "0011")
def test_every_node_is_expanded_again_at_each_hop(group, folder):
    seeds = torch.tensor([4, 7], dtype=torch.int32, device=group.device)
    for structure in structures(group):
        random.seed(1)
        nodes, edges, pointers, columns = structure.multilayer_sample_without_replacement(
            seeds, [2, 5]
        )
        assert nodes[2] is seeds and len(edges) == len(pointers) == len(columns) == 2
        for layer, count in enumerate([5, 2]):
            known, centres = nodes[layer].cpu(), nodes[layer + 1].cpu()
            assert torch.equal(known[: len(centres)], centres) and len(known.unique()) == len(known)
            assert pointers[layer].diff().tolist() == DEGREES[centres].clamp(max=count).tolist()
            assert torch.equal(edges[layer][0], columns[layer])
            assert known.dtype == edges[layer].dtype == pointers[layer].dtype == torch.int32
            for source, target in edges[layer].T.tolist():
                centre = centres[target]
                assert known[source] in COLUMNS[POINTERS[centre] : POINTERS[centre + 1]]
        random.seed(1)
        again = structure.multilayer_sample_without_replacement(seeds, [2, 5])[1]
        assert all(map(torch.equal, again, edges))


@on_ranks("0")
def test_the_structure_keeps_references_and_refuses_by_assertion(group, folder):
    structure = next(structures(group))
    structure.csr_col_ind.table[0] = 6
    sample = structure.unweighted_sample_without_replacement_one_hop
    assert sample(torch.tensor([1]), 5)[1].tolist() == [6]
    structure.csr_row_ptr.table[2] = 999
    with pytest.raises(wm.InvalidInputError, match="row pointers"):
        sample(torch.tensor([1]), 5)
    for refused in (
        lambda: structure.set_edge_attribute("odd", structure.csr_col_ind),
        lambda: structure.set_node_attribute("x", structure.csr_col_ind),
        lambda: structure.set_csr_graph(structure.csr_col_ind, structure.csr_col_ind),
    ):
        with pytest.raises(AssertionError):
            refused()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_graph_ops(group, dtype):
    def ids(*values, dtype=dtype):
        return torch.tensor(values, dtype=dtype, device=group.device)

    nodes, mapping = wgth.graph_ops.append_unique(ids(7, 3, 7), ids(5, 3, 9, 5, 7), True)
    assert (nodes.tolist(), mapping.tolist()) == ([7, 3, 7, 5, 9], [3, 1, 4, 3, 0])
    assert (nodes.dtype, mapping.dtype) == (dtype, torch.int32)
    assert wgth.graph_ops.append_unique(ids(), ids()).tolist() == []
    assert wgth.graph_ops.append_unique(ids(2), ids()).tolist() == [2]

    csr = ids(0, 2, 2, 3, dtype=torch.int32), ids(0, 4, 1, dtype=torch.int32)
    pointers, columns = wgth.graph_ops.add_csr_self_loop(*csr)
    assert (pointers.tolist(), columns.tolist()) == ([0, 3, 4, 6], [0, 0, 4, 1, 2, 1])
