"""Forming a group, however the program was launched."""

import ctypes
import functools
import importlib.util
import os
import re
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import _native
from ._arguments import natural
from ._errors import InvalidInputError
from ._group import Group
from ._transports import find_transport

_TIMEOUT = 600
_BUFFER_BYTES = 128 << 20

_default: Group | None = None
_default_settings: dict[str, Any] = {}


def init(
    device: Any = None,
    timeout: float | timedelta = _TIMEOUT,
    *,
    group: Any = None,
    buffer_bytes: int = _BUFFER_BYTES,
    staging: str = "pinned",
    progress: bool = True,
) -> Group:
    """Forms a group: alone, under torchrun or mpirun, or of torch's default process group. Collective.

    Tables that name no group use it. Calling again with the same or no arguments returns the same group.

    Args:
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. By default, a GPU if there is one.
        timeout: The limit of every wait, in seconds.
        group: A `torch.distributed` process group or mpi4py communicator, whose ranks form the group.
            It serves tables that name no group only if no other does.
        buffer_bytes: The rows that a rank can relay in one round. Each holds about three times this.
        staging: "pinned" or "pageable": how host arrays travel to and from the GPU.
        progress: Whether long loads and saves draw a bar on rank 0's terminal.
    """
    global _default, _default_settings
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise InvalidInputError(
            f"the timeout must be a number of seconds above zero, not {timeout!r}"
        )
    if staging not in ("pinned", "pageable"):
        raise InvalidInputError(f"staging is 'pinned' or 'pageable', not {staging!r}")
    settings: dict[str, Any] = {
        "timeout": timedelta(seconds=min(seconds, 2**30)),
        "buffer_bytes": natural(buffer_bytes, "buffer_bytes"),
        "pinned": staging == "pinned",
        "progress": bool(progress),
        **_choose_device(device),
    }
    current = _default if _default is not None and _default._is_open() else None
    bare = (device, timeout, buffer_bytes, staging, progress) == (
        None,
        _TIMEOUT,
        _BUFFER_BYTES,
        "pinned",
        True,
    )
    if current is not None and group is None and (bare or settings == _default_settings):
        warn_if_outgrown(current)
        return current
    if settings["cuda"] is not False and _native.gpu_count():
        _load_wheel_libraries()
    formed = Group(_native.Group(find_transport(group, settings["timeout"]), settings))
    formed._stands_for_all = group is None
    if group is None or current is None:
        _default, _default_settings = formed, settings
    return formed


def warn_if_outgrown(group: Group) -> None:
    """Warns once if torch has formed a group of more ranks since `group` took itself for the whole job."""
    dist = sys.modules.get("torch.distributed")
    if not (group._stands_for_all and dist and dist.is_available() and dist.is_initialized()):
        return
    if dist.get_world_size() > group.size:
        group._stands_for_all = False
        warnings.warn(
            f"wholemem's default group has only {group.size} of torch's {dist.get_world_size()} ranks, "
            "so each rank has private tables. Make the first table after torch's process group has started: "
            "in Lightning, in `setup` and not in `__init__`",
            stacklevel=4,
        )


def _choose_device(device: Any) -> dict[str, Any]:
    """`cuda` is None for whichever there is; `gpu` is None to go by the rank's position on its machine."""
    name = (
        f"cuda:{device}" if isinstance(device, int) else "auto" if device is None else str(device)
    )
    match = re.fullmatch(r"cpu(?::0)?|auto|cuda(?::(\d{1,4}))?", name)
    if match is None:
        raise InvalidInputError(f"the device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    torch = sys.modules.get("torch")
    if name.startswith("cpu") or (
        name == "auto" and torch is not None and not torch.cuda.is_available()
    ):
        return {"cuda": False, "gpu": None}
    gpu, local_rank = None, os.environ.get("LOCAL_RANK", "")
    if match[1]:
        gpu = int(match[1])
    elif torch is not None and torch.cuda.is_initialized() and torch.cuda.current_device():
        gpu = torch.cuda.current_device()
    elif local_rank.isdigit() and _native.gpu_count():
        gpu = int(local_rank) % _native.gpu_count()
    return {"cuda": None if name == "auto" else True, "gpu": gpu}


@functools.cache
def _load_wheel_libraries() -> None:
    """Loads the NVRTC and NCCL that pip installs for torch, which the system's loader would not find."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*", "libnccl.so.2"):
            for path in Path(folder).glob(f"*/lib/{name}"):
                ctypes.CDLL(str(path))
