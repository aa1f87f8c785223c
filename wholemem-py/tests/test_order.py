"""Nothing reads rows before they are there, or after they may have changed."""

import gc
import time

import numpy as np
import pytest
import torch
from ranks import on_ranks, only_gpu, placements

import wholemem as wm

RAMP = np.arange(8)


def test_a_table_is_written_from_its_own_view(group):
    for settings in placements(group):
        table = wm.Table.from_array(RAMP, **settings)
        table[1:] = table.local()[:-1]
        assert table[:].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
        table.scatter_add(table.local()[2:5], table.local()[5:])
        assert table[:].tolist() == [0, 4, 6, 8, 3, 4, 5, 6]
        table.gather(RAMP[::-1], out=table.local())
        assert table[:].tolist() == [6, 5, 4, 3, 8, 6, 4, 0]


def test_a_gather_may_overwrite_its_ids(group):
    table = wm.Table.from_array(np.arange(1 << 16)[::-1])
    ids = torch.arange((1 << 16) + 1, device=group.device)
    table.gather(ids[:-1], out=ids[1:])
    assert ids[1:].tolist() == list(range(1 << 16))[::-1]


@on_ranks("00", "0011")
def test_ranks_shift_their_shards_and_cannot_gather_into_them(group, folder):
    for settings in placements(group):
        table = wm.Table.from_array(RAMP, **settings)
        table[(table.local_ids() + 1) % 8] = table.local()
        assert table[:].tolist() == np.roll(RAMP, 1).tolist()
        with pytest.raises(wm.UnsupportedError, match="view of the table"):
            table.gather(table.local_ids(), out=table.local())


@on_ranks("00")
def test_a_barrier_waits_for_a_prefetch(group, folder):
    table = wm.Table((1 << 18, 32), layout="chunked")
    # Both ranks need the same ids, whatever earlier tests have drawn.
    ids = torch.randperm(1 << 18, generator=torch.Generator().manual_seed(0))
    for number in range(5):
        prefetch = table.prefetch(ids) if group.rank == 0 else None
        group.barrier()
        if prefetch is None:
            table.scatter(ids[-100:], number + 1, one_sided=True)
        else:
            assert (prefetch.wait()[-100:] == number).all()
        group.barrier()


def test_a_view_is_handed_out_after_a_prefetch(group):
    table = wm.Table((1 << 18, 32))
    ids = torch.randperm(1 << 18)
    prefetch = table.prefetch(ids)
    table.local("torch")[ids[-100:]] = 1
    assert not prefetch.wait().any()


def cached(**settings):
    return wm.Table((64, 2), cache=wm.Cache(0.5, np.arange(64)), location="host", **settings)


@pytest.mark.parametrize(
    "keep",
    [
        lambda table: table.local(),
        lambda table: table.whole()[8:].T,
        lambda table: np.split(table.local(), 2)[1],
        lambda table: table.local("torch"),
        lambda table: table.local("torch").detach()[8:].t(),
        lambda table: table.local("torch").data.split(8)[1],
        lambda table: table.local("torch").numpy()[1:],
    ],
)
def test_a_view_that_outlives_its_edit_is_read_only(group, keep):
    table = cached()
    with table.edit():
        view = keep(table)
        view += 1
        copy = view * 2
    copy += 1
    for write in (lambda: view.__setitem__(0, 5), lambda: view.__iadd__(1)):
        with pytest.raises(ValueError, match=r"read-only|edit"):
            write()
        with table.edit(), pytest.raises(ValueError, match=r"read-only|edit"):
            write()
    assert table[:].max() == 1


def test_autograd_sees_a_gather_into_a_tensor_that_it_has_saved(group):
    table = wm.Table(4)
    ids = torch.arange(2, device=group.device)
    rows = table[ids]
    loss = (torch.ones_like(rows, requires_grad=True) * rows).sum()
    table.gather(ids + 2, out=rows)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with torch.inference_mode():
        assert not table.gather(ids, out=torch.ones_like(rows)).any()


@on_ranks("0011")
def test_an_exception_ends_an_edit(group, folder):
    table = cached(layout="hierarchy")
    ids = torch.arange(64, device=group.device)
    with pytest.raises(Exception, match="no luck"), table.edit():
        view = table.local()
        view[:] = 3
        if group.rank == 1:
            raise KeyError("no luck")
    assert not view.flags.writeable and not table.local().flags.writeable
    assert (table[ids] == 3).all() and table.stats()["cache_hits"] > 0
    with table.edit():
        with table.edit():
            pass
        table.local()[:] = 4
    assert (table[ids] == 4).all()


@only_gpu
def test_a_capture_survives_dropped_tables_and_keeps_its_own(group):
    ids = torch.tensor([1, 2], device=group.device)
    tables = [
        wm.Table.from_array(np.arange(1 << 20, dtype="f4"), **each)
        for each in placements(group)[4:6]
    ]
    dropped = [wm.Table((1 << 16, 16), **settings) for settings in placements(group)]
    prefetch = dropped[-1].prefetch(ids)
    for table in tables:
        table[ids]
    # Collecting an earlier test's graph would spoil the capture.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = [table[ids] for table in tables]
        del prefetch, table
        dropped.clear()
        tables.clear()
        gc.collect()
        time.sleep(0.5)
        rows.append(rows[0] + rows[1])
    others = [wm.Table(1 << 20, **settings) for settings in placements(group)]
    ids += 10
    graph.replay()
    assert [each.tolist() for each in rows] == [[11, 12], [11, 12], [22, 24]] and len(others) == 8


@only_gpu
def test_collective_calls_refuse_a_capture(group):
    table = wm.Table.from_array(np.arange(4), layout="hierarchy")
    ids = torch.tensor([3], device=group.device)
    table.prefetch(ids).wait()
    gc.collect()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for call in (table.gather, table.prefetch, lambda ids: table.scatter(ids, ids)):
            with pytest.raises(wm.UnsupportedError, match="only one-sided gathers"):
                call(ids + 0)
    assert table[ids].tolist() == [3]


@only_gpu
@pytest.mark.parametrize("location", ["device", "host"])
def test_a_dropped_table_outlasts_the_kernels_that_read_its_view(group, location):
    table = wm.Table.from_array(np.ones(1 << 22, "f4"), location=location)
    ids = torch.arange(1 << 22, device=group.device)
    table[ids].sum()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        table[ids].sum()
        torch.cuda._sleep(1_000_000_000)
        total = table[ids].sum()
    del table
    stream.synchronize()
    assert total.item() == 1 << 22


@only_gpu
def test_a_save_waits_for_writes_through_a_view(group, tmp_path):
    table = wm.Table((4, 2))
    view = table.local()
    with torch.cuda.stream(torch.cuda.Stream()):
        view.fill_(0)
        torch.cuda._sleep(300_000_000)
        view.fill_(1)
        table.save(tmp_path)
    assert (wm.Table.load(tmp_path)[:] == 1).all()
