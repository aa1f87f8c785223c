"""Two ranks that exit or fork in the middle of a call: `exit_program.py DEVICE FOLDER SCENARIO...`.

Under mpirun it is one rank of one scenario. Otherwise it starts the ranks of each scenario itself,
over gloo, as forks that go through an ordinary exit. A stage is the number of transfers that a call
has begun.
"""

import atexit
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

ROWS = np.arange(400_000.0).reshape(-1, 100)
IDS = np.arange(len(ROWS))[::-1]


class Stages:
    """Counts and slows the transfers, so that the main thread can act between any two."""

    def __init__(self):
        from wholemem import _transports

        self.count = 0
        self.slow = False
        for kind in (_transports.Gloo, _transports.Mpi):
            kind.start = self.counting(kind.start)

    def counting(self, start):
        def counted(*arguments):
            self.count += 1
            time.sleep(0.01 * self.slow)
            return start(*arguments)

        return counted

    def begin(self):
        self.count = 0
        self.slow = True

    def reach(self, stage):
        end = time.monotonic() + 1
        while self.count < stage and time.monotonic() < end:
            time.sleep(0.001)


def fork_and_exit(child):
    """The child leaves by the ordinary way, which drops all that it has inherited."""
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        child()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def rank_program(device, folder, scenario):
    name, _, stage = scenario.partition(":")
    late = []
    atexit.register(lambda: [save() for save in late])
    import wholemem as wm

    stages = Stages()
    group = wm.init(device, timeout=30, buffer_bytes=8 << 20)
    table = wm.Table.from_array(ROWS, layout="hierarchy")
    table[IDS]
    stages.begin()
    if name in ("prefetch", "exit", "close"):
        prefetch = table.prefetch(IDS)
        stages.reach(int(stage))
        if group.rank == 1:
            assert (prefetch.wait() == ROWS[IDS]).all()
        elif name == "close":
            group.close()
        elif name == "exit":
            sys.exit(0)
        return prefetch
    if name == "daemon":
        own = table.on(group.duplicate())

        def gather_for_ever():
            try:
                while True:
                    own[IDS]
            except (wm.PeerLostError, wm.PoisonedError):
                return

        threading.Thread(target=gather_for_ever, daemon=True).start()
        stages.begin()
        stages.reach(int(stage))
        return group.barrier()
    if name == "save":

        def save_late():
            threading.main_thread().join()
            table.save(folder / "thread")

        late.append(lambda: table.save(folder / "atexit"))
        return threading.Thread(target=save_late).start()

    mapped = wm.Table.from_array(ROWS, group=group.split(group.rank))

    def in_child():
        for refused in (lambda: table[0], lambda: prefetches[0].wait(), lambda: mapped[0]):
            try:
                assert refused().shape[-1] == 100
            except wm.UnsupportedError as error:
                assert "filter_per_worker=False" in str(error)

    for stage in range(1, 6):
        stages.begin()
        prefetches = [table.prefetch(IDS), mapped.prefetch(IDS)]
        stages.reach(stage)
        fork_and_exit(in_child)
        assert all((prefetch.wait() == ROWS[IDS]).all() for prefetch in prefetches)
    for stage in range(1, 12, 2):
        stages.begin()
        saver = threading.Thread(target=table.save, args=[folder / "fork"])
        saver.start()
        stages.reach(stage)
        fork_and_exit(in_child)
        saver.join()
    stages.slow = False
    assert (wm.Table.load(folder / "fork")[IDS] == ROWS[IDS]).all()


def start_ranks(scenario, folder):
    """Returns the rank in each new process, and None in this one once they have ended."""
    children = []
    for rank in range(2):
        children.append(os.fork())
        if children[-1] == 0:
            os.environ["WHOLEMEM_NODE_ID"] = str(rank)
            dist.init_process_group(
                "gloo", f"file://{folder}/{scenario}.store", rank=rank, world_size=2
            )
            # torch's own group cannot be dropped in a forked process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
            return rank
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(scenario, codes, flush=True)
    if any(codes):
        # The test then shows what the ranks have printed.
        sys.exit(1)


device, folder, *scenarios = sys.argv[1:]
if "OMPI_COMM_WORLD_RANK" in os.environ:
    os.environ["WHOLEMEM_NODE_ID"] = os.environ["OMPI_COMM_WORLD_RANK"]
    kept = rank_program(device, Path(folder), *scenarios)
else:
    import ctypes

    import torch.distributed as dist

    for scenario in scenarios:
        if start_ranks(scenario, folder) is not None:
            kept = rank_program(device, Path(folder), scenario)
            break
