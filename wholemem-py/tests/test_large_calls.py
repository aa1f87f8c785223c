"""Calls that name many rows in a few bytes. They go in pieces, and give what one piece would."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import on_ranks, only_cpu, resident_mib, run

import wholemem as wm

ROWS = 2_500_000


@on_ranks("0", "01")
def test_pieces_give_numpys_result(group, folder):
    table = wm.Table(ROWS, dtype="int32", layout="hierarchy")
    plain = np.zeros(ROWS, "int32")
    ramp = np.arange(ROWS, dtype="int32")
    mask = np.arange(ROWS) % 3 > 0
    # What rank 0 and rank 1 write in one call.
    for writes in [
        [(slice(None), ramp), ([5, ROWS - 1], -1)],
        [([7, 8], -2), (slice(None, 7, -2), 4)],
        [(mask, ramp[mask] * 2), (torch.from_numpy(~mask), 9)],
        [(range(ROWS - 1, 0, -1), ramp[1:]), (slice(100, 200), ramp[:100])],
        [(slice(ROWS // 2), ramp[ROWS // 2 :]), (slice(ROWS // 2, None), torch.tensor(6))],
        [(slice(None), 0), ([[9, 9], [3, 9]], torch.tensor([[1, 2], [3, 4]]))],
        [(slice(None), 8), ([], [])],
    ]:
        ids, values = writes[group.rank]
        table[ids] = values
        for ids, values in writes[: group.size]:
            plain[np.asarray(ids) if torch.is_tensor(ids) else ids] = np.asarray(values)
        np.testing.assert_array_equal(table[:], plain)
    with pytest.raises(IndexError, match=str(ROWS)):
        table[np.arange(1, ROWS + 1) if group.rank == group.size - 1 else slice(None)] = 0
    with pytest.raises(wm.InvalidInputError):
        table[:] = None if group.rank == group.size - 1 else 7
    # One rank reads in pieces, and the other in one call or ahead.
    for read in (lambda: table[[1, 2]], lambda: table.prefetch([1, 2]).wait()):
        np.testing.assert_array_equal(
            read() if group.rank else table[1:], plain[1:3] if group.rank else plain[1:]
        )
    with group.join():
        if group.rank == 0:
            table[:] = 1
            assert table[:].sum() == ROWS


@on_ranks("01")
def test_pieces_round_a_sum_once(group, folder):
    table = wm.Table(ROWS, dtype="bfloat16", layout="distributed")
    table[:] = 256
    table.scatter_add(slice(group.rank, None), 1.0)
    assert table[0] == 256
    assert (table[1:] == 258).all()

    wide = wm.Table((100_000, 128), dtype="bfloat16")
    wide[:] = 256
    ids = np.arange(-1, 100_000) % 50_000 if group.rank else np.full(100_000, -1)
    wide.scatter_add(ids, 1.0, padding=True)
    assert (wide[:49_999] == 258).all()
    assert (wide[50_000:] == 256).all()


def fill_and_read(group, layout):
    table = wm.Table(1 << 24, dtype="uint8", layout=layout)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mib()
    table[:] = 1
    assert table[:].all()
    return resident_mib("VmHWM") - before


@only_cpu
@pytest.mark.parametrize("layout", ["continuous", "hierarchy"])
def test_a_slice_is_never_spelled_out(device, layout):
    assert run(device, "0", fill_and_read, layout)[0] < 128
