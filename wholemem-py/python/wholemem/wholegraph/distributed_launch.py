"""Finding a rank's place under a launcher, or spawning the ranks."""

import os
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._errors import InvalidInputError
from ._left_out import left_out


class _Option(NamedTuple):
    variable: str
    env_name_suffix: str
    """How the option that renames the variable ends, after `launch_env_name_`."""
    default: str


_OPTIONS = {
    "rank": _Option("RANK", "world_rank", "0"),
    "world_size": _Option("WORLD_SIZE", "world_size", "1"),
    "local_rank": _Option("LOCAL_RANK", "local_rank", "0"),
    "local_size": _Option("LOCAL_WORLD_SIZE", "local_size", "1"),
    "master_addr": _Option("MASTER_ADDR", "master_addr", "localhost"),
    "master_port": _Option("MASTER_PORT", "master_port", "12335"),
}


def _current(name: str) -> int:
    option = _OPTIONS[name]
    return int(os.environ.get(option.variable, option.default))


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
    if option_value == empty_value:
        return get_value_from_env(env_name, fill_default)
    return option_value


def is_main_process() -> bool:
    return get_rank() == 0


def add_distributed_launch_options(parser: ArgumentParser) -> None:
    """Adds the flags that `distributed_launch` reads."""
    parser.add_argument("--launch-agent", default="mpi", help="mpi, pytorch or spawn")
    for name, option in _OPTIONS.items():
        unset = -1 if option.default.isdigit() else ""
        flag = f"--{name}".replace("_", "-")
        renaming_flag = f"--launch-env-name-{option.env_name_suffix}".replace("_", "-")
        parser.add_argument(flag, type=type(unset), default=unset)
        parser.add_argument(renaming_flag, default=option.variable)


def _run(main_func: Callable[[], Any], place: dict[str, Any]) -> None:
    for name, value in place.items():
        os.environ[_OPTIONS[name].variable] = str(value)
    main_func()


def _spawned(local_rank: int, main_func: Callable[[], Any], node: dict[str, Any]) -> None:
    """For spawn, the rank and the world size count nodes."""
    local_size = int(node["local_size"])
    rank = int(node["rank"]) * local_size + local_rank
    size = int(node["world_size"]) * local_size
    _run(main_func, {**node, "rank": rank, "world_size": size, "local_rank": local_rank})


def _place(args: Any) -> dict[str, Any]:
    """The flags' values, or else the environment's."""
    place: dict[str, Any] = {}
    for name, option in _OPTIONS.items():
        value: Any = getattr(args, name, -1)
        if value in (-1, ""):
            variable = getattr(args, f"launch_env_name_{option.env_name_suffix}", option.variable)
            value = os.environ.get(variable, option.default)
        place[name] = value
    return place


def distributed_launch_mpi(args: Any, main_func: Callable[[], Any]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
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
