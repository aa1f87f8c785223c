"""Faults that users of other stores have met, each on every layout and location."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import Pool, on_ranks, only_gpu, placements, resident_mib, run

import wholemem as wm

everywhere = on_ranks("00", "0011")


def trained(values, optimizer, lr, **settings):
    embedding = wm.torch.Embedding.from_table(wm.Table.from_array(values, **settings))
    return embedding, optimizer(embedding, lr)


@everywhere
def test_values_keep_their_bits(group, folder):
    large = 2**53 + np.arange(12).reshape(6, 2)
    halves = torch.arange(-300, 300).short().view(torch.bfloat16)
    for settings in placements(group):
        np.testing.assert_array_equal(wm.Table.from_array(large, **settings)[[5, 0]], large[[5, 0]])
        read = wm.Table.from_array(halves, **settings)[torch.arange(600)]
        assert torch.equal(read.cpu().view(torch.int16), halves.view(torch.int16))
        flat = wm.Table(7, **settings)
        flat[[6, 0]] = [10, 20]
        assert flat[[0, 6]].tolist() == [20, 10]


def keep_busy():
    torch.cuda._sleep(500_000_000)
    done = torch.cuda.Event()
    done.record()
    return done


@only_gpu
def test_a_gather_waits_for_no_other_stream(group):
    for settings in placements(group)[4:]:
        table = wm.Table.from_array(torch.arange(9.0), **settings)
        ids = torch.tensor([8], device="cuda")
        with torch.cuda.stream(ours := torch.cuda.Stream()):
            # The first use of a kernel loads it, which waits for the whole GPU.
            out = table[ids].zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            busy = keep_busy()
        with torch.cuda.stream(ours):
            assert table.gather(ids, out=out.zero_()).tolist() == [8]
        assert not busy.query()
        # Freeing memory does wait for the whole GPU.
        table.close()


@only_gpu
def test_a_host_view_shows_a_queued_scatter(group):
    for settings in placements(group)[::2]:
        table = wm.Table((4, 2), **settings)
        ids = torch.arange(4, device="cuda")
        ones = torch.ones(4, 2, device="cuda")
        for one_sided in [False, True][: 1 + (settings["layout"] in ("continuous", "chunked"))]:
            keep_busy()
            table.scatter(ids, ones.add_(1), one_sided=one_sided)
            assert (table.local() == 2 + one_sided).all()


@only_gpu
def test_a_large_host_scatter_needs_little_gpu_memory(group):
    values = torch.arange(2.0**21)[:, None].expand(-1, 128).contiguous()
    ids = torch.randperm(len(values))
    for settings in placements(group)[::2]:
        table = wm.Table(values.shape, **settings)
        free = torch.cuda.mem_get_info()[0]
        table[ids] = values
        assert free - torch.cuda.mem_get_info()[0] < 256 << 20
        assert torch.equal(table.local("torch")[ids, 127], values[:, 0])


def hold_a_table(group, die):
    table = wm.Table((1 << 16, 256), location="host")
    table[[group.rank]] = 1
    group.barrier()
    return os.kill(os.getpid(), signal.SIGKILL) if die else table[[0, 1, 2]][:, 0].tolist()


def test_killed_workers_leave_nothing_behind(device):
    def names():
        sockets = [
            line for line in Path("/proc/net/unix").read_text().splitlines() if "wholemem" in line
        ]
        # torch's OpenMP keeps a file for each process.
        shared = {name for name in os.listdir("/dev/shm") if "KMP" not in name}
        return shared, Path("/proc/sysvipc/shm").read_text(), len(sockets)

    before = names()
    with Pool(device, "00") as pool:
        pool.run(hold_a_table, True, absent=(0, 1))
        for worker in pool.workers:
            worker.join(60)
            assert worker.exitcode == -signal.SIGKILL
    assert names() == before
    assert run(device, "00", hold_a_table, False) == [[1, 1, 0]] * 2


def test_memory_and_descriptors_stay_flat(group):
    def work(gathers, tables):
        for number in range(tables):
            table = wm.Table((1000, 64), **every[number % len(every)])
            for _ in range(gathers // tables):
                table[ids]
        free = torch.cuda.mem_get_info()[0] / 2**20 if group.device != "cpu" else 0
        return np.array([resident_mib(), -free, len(os.listdir("/proc/self/fd"))])

    every = placements(group)
    ids = torch.arange(64, device=group.device)
    before = work(1000, 40)
    assert (work(100_000, 1000) - before <= [16, 16, 0]).all()


@everywhere
def test_gradients_are_summed_into_one_update(group, folder):
    for settings in placements(group):
        embedding, optimizer = trained(torch.ones(5, 1), wm.torch.SGD, 0.1, **settings)
        ids, weights = [([3, 3], [1.0, 2.0]), ([3], [4.0]), ([], []), ([], [])][group.rank]
        rows = embedding(ids)
        assert rows.shape == (len(ids), 1)
        (rows[:, 0] * torch.tensor(weights, device=rows.device)).sum().backward()
        optimizer.step()
        np.testing.assert_allclose(embedding.table[:][:, 0], [1, 1, 1, 0.3, 1], 1e-6)

        embedding, optimizer = trained(torch.ones(1, 1).bfloat16(), wm.torch.SGD, 0.5, **settings)
        (embedding([0] * (group.rank == 0)) * 0.5).sum().backward()
        optimizer.step()
        assert embedding.table[0] == 0.75


@everywhere
def test_a_resumed_run_equals_an_unbroken_one(group, folder):
    def steps(embedding, optimizer, numbers):
        for number in numbers:
            embedding((torch.arange(9) * number + group.rank) % 11).square().sum().backward()
            optimizer.step()
        return embedding.table[:]

    start = torch.arange(33.0).reshape(11, 3)
    for settings in placements(group):
        first = trained(start, wm.torch.Adam, 0.1, **settings)
        steps(*first, range(3))
        first[1].save(folder, extra={"step": 3})
        second = trained(start * 0, wm.torch.Adam, 7.0, **settings)
        assert second[1].load(folder) == {"step": 3}
        np.testing.assert_array_equal(steps(*second, [3, 4]), steps(*first, [3, 4]))


def save_ramp(group, folder):
    wm.Table.from_array(np.arange(70).reshape(10, 7)).save(folder)


def load_everywhere(group, folder):
    for settings in placements(group):
        np.testing.assert_array_equal(
            wm.Table.load(folder, **settings)[:], np.arange(70).reshape(10, 7)
        )


def test_a_checkpoint_loads_on_other_ranks(device, group, tmp_path):
    run(device, "0011", save_ramp, tmp_path)
    run(device, "000", load_everywhere, tmp_path)
    load_everywhere(group, tmp_path)


@everywhere
def test_one_rank_cannot_write_its_file(group, folder):
    save_ramp(group, folder)
    for settings in placements(group):
        with pytest.raises(OSError, match="/proc/nowhere"):
            wm.Table((10, 7), **settings).save("/proc/nowhere" if group.rank == 1 else folder)
    load_everywhere(group, folder)


def load_parts(group, folder):
    for settings in placements(group):
        wm.Table((1, 256), **settings)[[0]]
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_mib()
        table = wm.Table.from_files(folder / "x_part_*", dim=256, dtype="int32", **settings)
        # A GPU pins the shards that it maps, which then count for this process too.
        pinned = group.device != "cpu" and table.layout in ("continuous", "chunked")
        shards = 1024 / (1 if pinned else group.size) * (table.location == "host")
        assert resident_mib("VmHWM") - before - shards < 128
        assert table[[0, 299_999, 300_000, 2**20 - 1]][:, 255].tolist() == [0, 1, 0, 3]
        table.close()


def load_short_parts(group, folder):
    with pytest.raises(wm.Error, match="x_part_2_of_3"):
        wm.Table.from_files(folder / "x_part_*", dim=256, dtype="int32")


def test_uneven_parts_load_in_little_memory(device, tmp_path):
    for number, rows in enumerate([300_000, 0, 2**20 - 300_000]):
        with open(tmp_path / f"x_part_{number}_of_3", "wb") as file:
            if rows:
                file.seek(rows * 1024 - 4)
                file.write(np.int32(number + 1).tobytes())
    run(device, "00", load_parts, tmp_path)
    os.truncate(file.name, os.path.getsize(file.name) - 8)
    run(device, "00", load_short_parts, tmp_path)


@on_ranks("0011")
def test_ranks_run_out_of_batches_inside_a_join(group, folder):
    for settings in placements(group):
        embedding, optimizer = trained(torch.zeros(4, 1), wm.torch.SGD, 1.0, **settings)
        with group.join():
            for _ in range([2, 2, 2, 1][group.rank]):
                embedding([3]).sum().backward()
                optimizer.step()
        assert embedding.table[3] == -7


@everywhere
def test_one_rank_asks_past_the_end(group, folder):
    for settings in placements(group):
        table = wm.Table((10, 2), **settings)
        if group.rank == 1 or table.layout in ("distributed", "hierarchy"):
            with pytest.raises(IndexError, match=r"id 10 .* 10 rows"):
                table[[10 if group.rank == 1 else 0]]
        with pytest.raises(ValueError, match="integers"):
            table[[0.5 if group.rank == 1 else 0]] = 1
        assert not table[:].any()


@everywhere
def test_allocation_fails_on_one_rank(group, folder):
    for settings in placements(group):
        with pytest.raises(MemoryError, match=r"\d"):
            wm.Table((2**34, 64), partition=[0] * (group.size - 1) + [2**34], **settings)
        assert wm.Table((4, 64), **settings)[3].sum() == 0
