"""A program written for pylibwholegraph: `wholegraph_program.py {theirs|ours} FOLDER`.

It saves its results and checkpoints under its own name, and loads those that the other side has
saved.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

side = sys.argv[1]
folder = Path(sys.argv[2])
if side == "ours":
    import wholemem.wholegraph

    wholemem.wholegraph.install()
rank = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
device = "cuda" if torch.cuda.is_available() else "cpu"
# NCCL takes ranks that share a GPU for ranks on different machines.
os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

import pylibwholegraph.torch as wgth  # noqa: E402
from pylibwholegraph.torch.comm import set_world_info  # noqa: E402
from pylibwholegraph.torch.graph_ops import add_csr_self_loop  # noqa: E402

if size == 1:
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        f"file://{folder}/{side}.store",
        rank=0,
        world_size=1,
    )
else:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
wgth.init(rank, size, 0, size)
set_world_info(rank, size, 0, size)
comm = wgth.get_global_communicator()
results = {}
torch.manual_seed(0)
values = torch.randn(101, 12).to(device)
ids = torch.randint(101, (3, size, 40))
gradients = torch.randn(3, size, 40, 12)
everything = torch.arange(101, device=device)
mine = everything[rank::size].contiguous()
other = folder / {"ours": "theirs", "theirs": "ours"}[side]


def after_creation():
    """WholeGraph's ranks zero their own shards, and a late one could wipe a peer's scatter."""
    if device == "cuda":
        torch.cuda.synchronize()
    comm.barrier()


for memory_type in ("continuous", "chunked", "distributed"):
    for location in ("cuda", "cpu"):
        name = f"{memory_type}_{location}"
        tensor = wgth.create_wholememory_tensor(
            comm, memory_type, location, [101, 12], torch.float32, None
        )
        after_creation()
        tensor.scatter(values[mine], mine)
        if device == "cuda":
            torch.cuda.synchronize()
        comm.barrier()
        local, first = tensor.get_local_tensor()
        results[name] = tensor.gather(everything, force_dtype=torch.float16)
        results[f"{name} local"] = local.clone()
        results[f"{name} first"] = torch.tensor([first, *tensor.shape])
        results[f"{name} columns"] = tensor.get_sub_tensor([0, 4], [-1, 8]).gather(mine).cpu()
        comm.barrier()
        wgth.destroy_wholememory_tensor(tensor)

for method, parameters in {
    "sgd": {},
    "adam": {"weight_decay": 0.1},
    "adagrad": {},
    "rmsprop": {"alpha": 0.9},
}.items():
    embedding = wgth.create_embedding(comm, "distributed", "cuda", torch.float32, [101, 12])
    optimizer = wgth.create_wholememory_optimizer(embedding, method, parameters)
    after_creation()
    embedding.get_embedding_tensor().scatter(values[mine], mine)
    module = wgth.WholeMemoryEmbeddingModule(embedding)
    for step in range(3):
        module(ids[step, rank].to(device)).backward(gradients[step, rank].to(device))
        optimizer.step(0.05)
    embedding.save(f"{folder / side}_{method}")
    for stage in ("trained", "loaded"):
        results[f"{method} {stage}"] = embedding.gather(everything)
        for state in embedding.get_optimizer_state_names():
            results[f"{method} {state} {stage}"] = embedding.get_optimizer_state(state).gather(
                everything
            )
        module(mine).sum().backward()
        optimizer.step(1.0)
        embedding.load(f"{other if other.with_suffix('.0').exists() else folder / side}_{method}")
    wgth.destroy_embedding(embedding)


def mapped_copy(whole):
    tensor = wgth.create_wholememory_tensor(
        comm, "chunked", "cuda", [len(whole)], whole.dtype, None
    )
    after_creation()
    local, first = tensor.get_local_tensor()
    local.copy_(whole[first : first + len(local)])
    after_creation()
    return tensor


# The two sides draw with different generators, so this keeps what does not depend on the draws.
pointers = torch.nn.functional.pad(torch.randint(6, (101,)).cumsum(0), (1, 0))
graph = wgth.GraphStructure()
graph.set_csr_graph(
    mapped_copy(pointers), mapped_copy(torch.randint(101, (pointers[-1],), dtype=torch.int32))
)
graph.set_edge_attribute("weight", mapped_copy(torch.rand(graph.edge_count).round()))
centres = mine.int()
wanted = {"need_center_local_output": True, "need_edge_output": True}
for count in (-1, 0, 2, 5):
    hops = {
        "uniform": graph.unweighted_sample_without_replacement_one_hop(centres, count, **wanted),
        "weighted": graph.weighted_sample_without_replacement_one_hop(
            "weight", centres, count, **wanted
        ),
    }
    for way, drawn in hops.items():
        for index in (0, 2) if count == 2 else range(4):
            results[f"{way} hop of {count}, output {index}"] = drawn[index]
nodes, edges, offsets, columns = graph.multilayer_sample_without_replacement(centres[:7], [5, 5])
for layer in range(2):
    results[f"layer {layer} nodes"] = nodes[layer].sort().values
    results[f"layer {layer} sources"] = nodes[layer][columns[layer]].sort().values
    results[f"layer {layer} targets"] = nodes[layer + 1][edges[layer][1]].sort().values
    results[f"layer {layer} degrees"] = offsets[layer].diff().sort().values
with_loops = add_csr_self_loop(offsets[1], nodes[1][columns[1]])
results["pointers with loops"], results["columns with loops"] = with_loops

results = {name: result.cpu() for name, result in results.items()}
comm.barrier()
torch.save(results, folder / f"{side}.{rank}")
wgth.finalize()
