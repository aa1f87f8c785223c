"""The keywords of `save` and `load`, sorted into objects and plain values."""

from collections.abc import Iterator
from typing import Any

import torch

from .._errors import InvalidInputError
from ._stateful import BareTensor, DenseOptimizer, Model, Stateful, as_stateful

_MAX_DEPTH = 8


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """`value`, or all that is in a list, a tuple or a dict, under names such as "a.0"."""
    if depth < _MAX_DEPTH and type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _leaves(f"{name}.{key}", item, depth + 1)
    elif value is not None:
        yield name, value


def find_objects(given: dict[str, Any]) -> Iterator[Stateful]:
    """The objects among the arguments. Unlike `Arguments`, it refuses nothing."""
    for keyword, value in sorted(given.items()):
        for name, leaf in _leaves(keyword, value):
            item = as_stateful(name, leaf)
            if item is not None:
                yield item


class Arguments:
    """An argument is a plain value, or else an object or a container of nothing but objects."""

    def __init__(self, given: dict[str, Any], loading: bool) -> None:
        self.objects: list[Stateful] = []
        # The keyword under which each object was given, by the object's name.
        self.keywords: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        # All ranks must list their tables in one order.
        for keyword, value in sorted(given.items()):
            if not keyword.isidentifier():
                raise InvalidInputError(f"{keyword!r} is no name: use letters, digits and `_`")
            if loading and isinstance(value, torch.Tensor):
                self._add(keyword, BareTensor(keyword, value))
            else:
                self._sort(keyword, value, loading)
        self._name_parameters()

    def _sort(self, keyword: str, value: Any, loading: bool) -> None:
        objects = []
        plain = []
        for name, leaf in _leaves(keyword, value):
            item = as_stateful(name, leaf)
            if item is None:
                plain.append(name)
            else:
                objects.append(item)
        if plain and loading:
            raise InvalidInputError(
                f"`{plain[0]}` has no state to load into: leave it out, and `load` returns what "
                "was saved as a plain value"
            )
        if plain and objects:
            raise InvalidInputError(
                f"`{keyword}` mixes objects such as `{objects[0].name}` with plain values such as "
                f"`{plain[0]}`: give them under different keywords"
            )
        for item in sorted(objects, key=lambda each: each.name):
            self._add(keyword, item)
        if not objects:
            self.values[keyword] = value

    def _add(self, keyword: str, item: Stateful) -> None:
        if item.name in self.keywords:
            raise InvalidInputError(f"two objects are called `{item.name}`")
        self.keywords[item.name] = keyword
        self.objects.append(item)

    def _name_parameters(self) -> None:
        paths: dict[torch.Tensor, str] = {}
        for item in self.objects:
            if isinstance(item, Model):
                paths = item.parameter_paths() | paths
        for item in self.objects:
            if isinstance(item, DenseOptimizer):
                item.paths = paths
