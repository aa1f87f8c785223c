"""Finding a rank's place under a launcher, or spawning the ranks."""

import os
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidInputError

# Each option's variable, the word for it among the options that rename the variables, and its default.
_OPTIONS = {
    "rank": ("RANK", "world_rank", "0"),
    "world_size": ("WORLD_SIZE", "world_size", "1"),
    "local_rank": ("LOCAL_RANK", "local_rank", "0"),
    "local_size": ("LOCAL_WORLD_SIZE", "local_size", "1"),
    "master_addr": ("MASTER_ADDR", "master_addr", "localhost"),
    "master_port": ("MASTER_PORT", "master_port", "12335"),
}


def _current(option: str) -> int:
    variable, _, default = _OPTIONS[option]
    return int(os.environ.get(variable, default))


def get_rank() -> int:
    return _current("rank")


def get_world_size() -> int:
    return _current("world_size")


def get_local_rank() -> int:
    return _current("local_rank")


def get_local_size() -> int:
    return _current("local_size")


def is_main_process() -> bool:
    return get_rank() == 0


def add_distributed_launch_options(parser: ArgumentParser) -> None:
    """Adds the flags that `distributed_launch` reads."""
    parser.add_argument("--launch-agent", default="mpi", help="mpi, pytorch or spawn")
    for option, (variable, word, default) in _OPTIONS.items():
        unset = -1 if default.isdigit() else ""
        parser.add_argument(f"--{option.replace('_', '-')}", type=type(unset), default=unset)
        parser.add_argument(f"--launch-env-name-{word.replace('_', '-')}", default=variable)


def _run(main_func: Callable[[], Any], place: dict[str, Any]) -> None:
    os.environ.update({_OPTIONS[option][0]: str(value) for option, value in place.items()})
    main_func()


def _spawned(local_rank: int, main_func: Callable[[], Any], node: dict[str, Any]) -> None:
    """For spawn, the rank and the world size count nodes."""
    each = int(node["local_size"])
    rank, size = int(node["rank"]) * each + local_rank, int(node["world_size"]) * each
    _run(main_func, {**node, "rank": rank, "world_size": size, "local_rank": local_rank})


def distributed_launch(args: Any, main_func: Callable[[], Any]) -> None:
    """Runs `main_func` on each rank, with torchrun's variables set."""
    place: dict[str, Any] = {}
    for option, (variable, word, default) in _OPTIONS.items():
        given, name = getattr(args, option, -1), getattr(args, f"launch_env_name_{word}", variable)
        place[option] = os.environ.get(name, default) if given in (-1, "") else given
    if args.launch_agent == "mpi":
        from mpi4py import MPI

        world, node = MPI.COMM_WORLD, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        _run(
            main_func,
            place | dict(rank=world.rank, world_size=world.size, local_rank=node.rank, local_size=node.size),
        )
    elif args.launch_agent == "pytorch":
        _run(main_func, place)
    elif args.launch_agent != "spawn":
        raise InvalidInputError(f"the launch agent is 'mpi', 'pytorch' or 'spawn', not {args.launch_agent!r}")
    elif int(place["local_size"]) == 1:
        _spawned(0, main_func, place)
    else:
        torch.multiprocessing.spawn(_spawned, (main_func, place), int(place["local_size"]))
