"""Finding a rank's place under a launcher, or spawning the ranks."""

import os
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidInputError
from ._left_out import left_out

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


def get_master_addr() -> str:
    return os.environ.get("MASTER_ADDR", "")


def get_master_port() -> int:
    return _current("master_port")


class DistributedConfig:
    """This rank's place, as the functions of the same names give it."""

    get_rank = staticmethod(get_rank)
    get_world_size = staticmethod(get_world_size)
    get_local_rank = staticmethod(get_local_rank)
    get_local_size = staticmethod(get_local_size)
    get_master_addr = staticmethod(get_master_addr)
    get_master_port = staticmethod(get_master_port)

    def __getattr__(self, name: str) -> Any:
        if name not in _OPTIONS:
            raise AttributeError(name)
        return getattr(self, f"get_{name}")()


distributed_config = DistributedConfig()
main_spawn_routine = left_out(
    "main_spawn_routine", "it is a step of WholeGraph's own `distributed_launch_spawn`"
)


def get_value_from_env(env_name: str, fill_default: Any = None) -> Any:
    value = os.environ.get(env_name, fill_default)
    if value is None:
        raise InvalidInputError(f"neither a flag nor the environment variable {env_name} is set")
    return value


def get_value_from_option_and_env(
    option_value: Any, env_name: str, empty_value: Any, fill_default: Any = None
) -> Any:
    return (
        get_value_from_env(env_name, fill_default) if option_value == empty_value else option_value
    )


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


def _place(args: Any) -> dict[str, Any]:
    """The flags' values, or else the environment's."""
    place: dict[str, Any] = {}
    for option, (variable, word, default) in _OPTIONS.items():
        given, name = getattr(args, option, -1), getattr(args, f"launch_env_name_{word}", variable)
        place[option] = os.environ.get(name, default) if given in (-1, "") else given
    return place


def distributed_launch_mpi(args: Any, main_func: Callable[[], Any]) -> None:
    from mpi4py import MPI

    world, node = MPI.COMM_WORLD, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    found = dict(rank=world.rank, world_size=world.size, local_rank=node.rank, local_size=node.size)
    _run(main_func, _place(args) | found)


def distributed_launch_pytorch(args: Any, main_func: Callable[[], Any]) -> None:
    _run(main_func, _place(args))


def distributed_launch_spawn(args: Any, main_func: Callable[[], Any]) -> None:
    place = _place(args)
    if int(place["local_size"]) == 1:
        _spawned(0, main_func, place)
    else:
        torch.multiprocessing.spawn(_spawned, (main_func, place), int(place["local_size"]))


def distributed_launch(args: Any, main_func: Callable[[], Any]) -> None:
    """Runs `main_func` on each rank, with torchrun's variables set."""
    agents = {
        "mpi": distributed_launch_mpi,
        "pytorch": distributed_launch_pytorch,
        "spawn": distributed_launch_spawn,
    }
    if args.launch_agent not in agents:
        raise InvalidInputError(
            f"the launch agent is 'mpi', 'pytorch' or 'spawn', not {args.launch_agent!r}"
        )
    agents[args.launch_agent](args, main_func)
