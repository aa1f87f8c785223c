"""Tables and groups in spawned workers, which get their description but no rows.

A DataLoader sends its whole data set to its workers, also where they only sample.
"""

from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

from ._errors import InvalidInputError, UnsupportedError


class _Absent:
    """Takes the place of the native object."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(
            "a spawned process cannot use its parent's tables, graphs and groups: use them in the "
            "main process, and let a DataLoader's workers only sample from tensors; for PyG's "
            "loaders, pass filter_per_worker=False"
        )


def _rebuild(kind: type, state: dict[str, Any]) -> Any:
    described: Any = object.__new__(kind)
    vars(described).update(state, _native=_Absent())
    return described


def reduce_for_worker(item: Any, refusal: str, **reset: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns while a process is being spawned. At other times, an error.

    `reset` replaces the attributes that hold native objects.
    """
    if get_spawning_popen() is None:
        raise InvalidInputError(refusal)
    return _rebuild, (type(item), {**vars(item), **reset, "_native": None})
