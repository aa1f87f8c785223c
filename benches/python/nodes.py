"""wholemem and WholeGraph over NCCL, under torchrun. Each rank poses as a node, on the one GPU."""

import os
import statistics
import time

import pylibwholegraph.torch as wgth
import torch
from measuring import WORKLOADS, batches, report, require

import wholemem as wm

ROWS = 4 << 20
DIM = 128
BATCH = 65_536

rank = int(os.environ["RANK"])
size = int(os.environ["WORLD_SIZE"])
for variable in ("NCCL_HOSTID", "WHOLEMEMORY_BOOTID", "WHOLEMEM_NODE_ID"):
    os.environ[variable] = f"node{rank}"
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
wgth.init_torch_env(rank, size, 0, 1, "error")
group = wm.init("cuda")
comm = wgth.get_global_communicator()
torch.manual_seed(0)
plain = torch.randn(ROWS, DIM, device="cuda")
calls = {"wholemem": wm.Table.from_array(plain, layout="hierarchy").gather}
for layout in ("hierarchy", "distributed"):
    peer = wgth.create_wholememory_tensor(comm, layout, "cuda", [ROWS, DIM], torch.float32, None)
    local, first = peer.get_local_tensor()
    local.copy_(plain[first : first + len(local)])
    calls[f"wholegraph {layout}"] = peer.gather

torch.manual_seed(1 + rank)
for workload in WORKLOADS:
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for batch in batches(workload, ROWS, BATCH, 23, "cuda"):
        for name, call in calls.items():
            torch.cuda.synchronize()
            group.barrier()
            start = time.perf_counter()
            rows = call(batch)
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
            group.barrier()
            require(torch.equal(rows, plain[batch]), name)
    own_medians = [statistics.median(times[3:]) * 1e3 for times in seconds.values()]
    # A table with a row for each rank.
    medians = wm.Table.from_local([own_medians])[:]
    if rank == 0:
        slowest = dict(zip(calls, medians.max(0), strict=True))
        report("nodes", {"emulated_nodes": size, "ids": workload}, "ms", slowest)
wgth.finalize()
