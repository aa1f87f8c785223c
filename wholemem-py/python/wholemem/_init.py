"""Forming a group, however the program was launched."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import re
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._arguments import natural
from ._collective import NO_PEERS, Entry
from ._errors import InvalidInputError
from ._group import Group
from ._transports import find_transport

_TIMEOUT = 600
_BUFFER_BYTES = 128 << 20


class _Device(NamedTuple):
    cuda: bool | None
    """None for whichever there is."""
    gpu: int | None
    """None to go by the rank's position on its machine."""


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The checked arguments of `init`, under the names that the native module reads."""

    timeout: timedelta
    buffer_bytes: int
    pinned: bool
    progress: bool
    cuda: bool | None
    gpu: int | None


_default: Group | None = None
_default_settings: _Settings | None = None
_lone: dict[_Settings, Group] = {}


def init(
    device: Any = None,
    timeout: float | timedelta = _TIMEOUT,
    *,
    group: Any = None,
    buffer_bytes: int = _BUFFER_BYTES,
    staging: str = "pinned",
    progress: bool = True,
) -> Group:
    """Forms a group: alone, under torchrun or mpirun, or of torch's default process group.

    Collective. Tables that name no group use it. Calling again with the same or no arguments
    returns the same group.

    Args:
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. By default, a GPU if there is one.
        timeout: The limit of every wait, in seconds.
        group: A `torch.distributed` process group or mpi4py communicator, whose ranks form the
            group. It serves tables that name no group only if no other does.
        buffer_bytes: The rows that a rank can relay in one round. Each rank holds about three
            times this.
        staging: "pinned" or "pageable": how host arrays travel to and from the GPU.
        progress: Whether long loads and saves draw a bar on rank 0's terminal.
    """
    global _default, _default_settings
    settings = _check_settings(device, timeout, buffer_bytes, staging, progress)
    no_arguments = (
        device is None
        and timeout == _TIMEOUT
        and buffer_bytes == _BUFFER_BYTES
        and settings.pinned
        and settings.progress
    )
    current = open_default()
    if current is not None and group is None and (no_arguments or settings == _default_settings):
        warn_if_outgrown(current)
        return current
    _load_libraries_for(settings)
    transport = find_transport(group, settings.timeout)
    formed = Group(_native.Group(transport, dataclasses.asdict(settings)))
    formed._is_whole_job = group is None
    if group is None or current is None:
        _default = formed
        _default_settings = settings
    return formed


def lone_group(like: Group | None) -> Group:
    """A group of this process alone, on the device of `like` or else of the default group.

    Without either, it is on the device that `init` would choose.
    """
    like = like or open_default()
    settings = _check_settings(like and like.device, _TIMEOUT, _BUFFER_BYTES, "pinned", False)
    group = _lone.get(settings)
    if group is None:
        _load_libraries_for(settings)
        formed = Group(_native.Group(None, dataclasses.asdict(settings)))
        # Other settings may have led to this device.
        same_device = (each for each in _lone.values() if each.device == formed.device)
        group = _lone[settings] = next(same_device, formed)
    return group


def _load_libraries_for(settings: _Settings) -> None:
    if settings.cuda is not False and _native.gpu_count():
        _load_wheel_libraries()


def open_default() -> Group | None:
    if _default is not None and _default._is_open():
        return _default
    return None


def default_entry() -> Entry:
    """The entry to a call that lacks the table which would have told its group.

    The peers most likely wait on the default group.
    """
    group = open_default()
    return NO_PEERS if group is None else group._entry


def warn_if_outgrown(group: Group) -> None:
    """Warns once if `group` was taken for the whole job, and torch now has more ranks."""
    if not group._is_whole_job:
        return
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return
    if dist.get_world_size() > group.size:
        group._is_whole_job = False
        warnings.warn(
            f"wholemem's default group has only {group.size} of torch's {dist.get_world_size()} "
            "ranks, so each rank has private tables. Make the first table after torch's process "
            "group has started: in Lightning, in `setup` and not in `__init__`",
            stacklevel=4,
        )


def _check_settings(
    device: Any, timeout: Any, buffer_bytes: Any, staging: Any, progress: Any
) -> _Settings:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise InvalidInputError(
            f"the timeout must be a number of seconds above zero, not {timeout!r}"
        )
    if staging not in ("pinned", "pageable"):
        raise InvalidInputError(f"staging is 'pinned' or 'pageable', not {staging!r}")
    chosen = _choose_device(device)
    return _Settings(
        timeout=timedelta(seconds=min(seconds, 2**30)),
        buffer_bytes=natural(buffer_bytes, "buffer_bytes"),
        pinned=staging == "pinned",
        progress=bool(progress),
        cuda=chosen.cuda,
        gpu=chosen.gpu,
    )


def _choose_device(device: Any) -> _Device:
    if device is None:
        name = "auto"
    elif isinstance(device, int):
        name = f"cuda:{device}"
    else:
        name = str(device)
    match = re.fullmatch(r"cpu(?::0)?|auto|cuda(?::(?P<gpu>\d{1,4}))?", name)
    if match is None:
        raise InvalidInputError(f"the device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if name.startswith("cpu"):
        return _Device(cuda=False, gpu=None)
    if match["gpu"]:
        return _Device(cuda=True, gpu=int(match["gpu"]))
    if name == "cuda":
        return _Device(cuda=True, gpu=_preferred_gpu())
    torch = sys.modules.get("torch")
    if torch is not None and not torch.cuda.is_available():
        return _Device(cuda=False, gpu=None)
    return _Device(cuda=None, gpu=_preferred_gpu())


def _preferred_gpu() -> int | None:
    """The GPU that the program has chosen in torch, or else the one for its local rank."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return torch.cuda.current_device()
    local_rank = os.environ.get("LOCAL_RANK", "")
    if local_rank.isdigit() and _native.gpu_count():
        return int(local_rank) % _native.gpu_count()
    return None


@functools.cache
def _load_wheel_libraries() -> None:
    """Loads the NVRTC and NCCL that pip installs for torch, which the system's loader misses."""
    spec = importlib.util.find_spec("nvidia")
    if spec is None:
        return
    for folder in spec.submodule_search_locations or []:
        for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*", "libnccl.so.2"):
            for path in Path(folder).glob(f"*/lib/{name}"):
                ctypes.CDLL(str(path))
