"""GraphSAGE with DDP, on CPUs or GPUs, alone or under torchrun.

The ranks share one copy of the features. On a GPU, each padded step replays as a CUDA graph.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from graphs import generate, read_planetoid
from starting import start
from tqdm import tqdm

import wholemem as wm

FAN_OUT = [10, 10]
# DDP settles its buckets in its first steps, which must come before a capture.
EAGER_STEPS = 11

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "folder", nargs="?", type=Path, help="a Planetoid folder; by default, a generated graph"
)
parser.add_argument("--name", default="Cora", help="the data set in that folder")
parser.add_argument("--device", help="cpu or cuda; by default, a GPU if there is one")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch", type=int, default=128, help="seeds on each rank")
parser.add_argument(
    "--plain", action="store_true", help="give each rank its own features, to compare"
)
args = parser.parse_args()

group = start(args.device)
data = read_planetoid(args.folder, args.name) if args.folder else generate(20_000)
torch.manual_seed(0)
classes = int(data.y.max()) + 1
model = wm.pyg.GraphSAGE(data.num_features, 64, len(FAN_OUT), classes, dropout=0.5)
model.to(group.device)
if not args.plain:
    data.x = wm.Table.from_array(data.x, cache=wm.Cache(0.1))

train_loader = wm.pyg.NeighborLoader(
    data,
    FAN_OUT,
    data.train_mask,
    batch_size=args.batch,
    shuffle=True,
    split=True,
    pad=True,
    pool_last_hop="mean",
)
test_loader = wm.pyg.NeighborLoader(data, FAN_OUT, data.test_mask, batch_size=1024, split=True)

on_gpu = group.device != "cpu"
if on_gpu:
    # To be captured, DDP must be made and warmed up in a stream other than the default.
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
trained = torch.nn.parallel.DistributedDataParallel(model) if group.size > 1 else model
host_group = dist.new_group(backend="gloo") if group.size > 1 else None
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4, capturable=on_gpu)
loss = torch.zeros((), device=group.device)


def step(batch: Any) -> None:
    # The gradients keep their memory, so that eager steps and replayed ones can take turns.
    optimizer.zero_grad(set_to_none=False)
    seeds = batch.batch_size
    own_loss = F.cross_entropy(trained(batch)[:seeds], batch.y[:seeds])
    own_loss.backward()
    optimizer.step()
    loss.copy_(own_loss.detach())


def all_are_padded(batch: Any) -> bool:
    """NCCL needs all ranks to replay a step, or none."""
    padded = torch.tensor(int(batch.padded))
    if host_group is not None:
        dist.all_reduce(padded, dist.ReduceOp.MIN, host_group)
    return bool(padded)


graph = None
steps = 0
replayed = 0
for epoch in tqdm(range(args.epochs), unit="epoch", disable=True if group.rank else None):
    for batch in train_loader:
        steps += 1
        if not on_gpu or steps <= EAGER_STEPS or not all_are_padded(batch):
            step(batch)
            continue
        if graph is None:
            graph = torch.cuda.CUDAGraph()
            # NCCL's threads and the loader's go on meanwhile.
            with torch.cuda.graph(
                graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
            ):
                step(batch)
        graph.replay()
        replayed += 1
    if group.rank == 0:
        tqdm.write(f"epoch {epoch}: loss {loss.item():.6f}")

model.eval()
correct = torch.zeros((), device=group.device)
with torch.no_grad():
    for batch in test_loader:
        correct += (model(batch).argmax(1) == batch.y[: batch.batch_size]).sum()
if group.size > 1:
    dist.all_reduce(correct)
if group.rank == 0:
    print(f"replayed {replayed} of {steps} steps")
    print(f"test accuracy {correct / len(test_loader.dataset):.3f}")
# NCCL does not shut down while a graph holds its calls.
del graph
if group.size > 1:
    dist.destroy_process_group()
