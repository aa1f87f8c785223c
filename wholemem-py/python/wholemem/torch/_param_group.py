"""A parameter group that knows when it has changed."""

import weakref
from collections.abc import Callable
from typing import Any

from .._group import Group
from .._step import Hyperparameters, hyperparameters


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(group: "ParamGroup", *args: Any, **kwargs: Any) -> Any:
        result = method(group, *args, **kwargs)
        group.note_change()
        return result

    return change


class ParamGroup(dict[str, Any]):
    """A dict that tells its optimizer of each change, once a CUDA graph holds the step."""

    checked: tuple[int, Hyperparameters] | None = None
    """A number of ranks, and the hyperparameters for it, until the next change."""
    _listener: "weakref.WeakMethod[Callable[[], None]] | None" = None

    def report_to(self, method: Callable[[], None]) -> None:
        self._listener = weakref.WeakMethod(method)

    def note_change(self) -> None:
        self.checked = None
        listener = self._listener and self._listener()
        if listener is not None:
            listener()

    __setitem__ = _reporting(dict.__setitem__)
    __delitem__ = _reporting(dict.__delitem__)
    __ior__ = _reporting(dict.__ior__)
    update = _reporting(dict.update)
    setdefault = _reporting(dict.setdefault)
    pop = _reporting(dict.pop)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def without_params(param_group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in param_group.items() if key != "params"}


def numbers_of(param_group: dict[str, Any], group: Group) -> Hyperparameters:
    """Its hyperparameters for the embeddings of `group`."""
    checked = getattr(param_group, "checked", None)
    if checked is not None and checked[0] == group.size:
        return checked[1]
    numbers = hyperparameters(param_group, group, 1 / group.size if param_group["average"] else 1.0)
    # A tensor or a list could change unseen.
    values = without_params(param_group).values()
    if isinstance(param_group, ParamGroup) and all(map(_is_fixed, values)):
        param_group.checked = group.size, numbers
    return numbers


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return isinstance(value, int | float | str | None)
