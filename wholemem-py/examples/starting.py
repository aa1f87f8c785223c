"""How the examples start their ranks."""

import os

import torch
import torch.distributed as dist

import wholemem as wm


def start(device: str | None) -> wm.Group:
    """Joins the other ranks under torchrun, or runs alone."""
    group = wm.init(device)
    on_gpu = group.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(group.device)
    if group.size > 1:
        if on_gpu and torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            # NCCL takes ranks that share a GPU only if they pose as different hosts.
            os.environ.setdefault("NCCL_HOSTID", f"rank-{group.rank}")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return group
