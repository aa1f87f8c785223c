"""A parameter group that keeps a captured step's hyperparameters up to date."""

import weakref
from collections.abc import Callable
from typing import Any, Self


class ParamGroup(dict[str, Any]):
    """A dict that tells its optimizer of each change, once a CUDA graph holds the step."""

    _listener: "weakref.WeakMethod[Callable[[], None]] | None" = None

    def report_to(self, method: Callable[[], None]) -> None:
        self._listener = weakref.WeakMethod(method)

    def _report(self) -> None:
        listener = self._listener and self._listener()
        if listener is not None:
            listener()

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._report()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self._report()

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
