"""The end of the process: after everything that the program itself does at exit."""

import atexit
import os
from collections.abc import Callable
from typing import Any

from . import _native


class _LastHandler:
    """atexit lets go of its handlers once it has run them all, so this one works when it is deleted.

    That way a program can save from a handler, whenever it has registered that.
    """

    def __init__(self) -> None:
        self.process = os.getpid()
        self.farewells: list[Callable[[], None]] = []

    def __call__(self) -> None:
        pass

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self.process == getpid():
            _native.prepare_exit()
            for farewell in reversed(self.farewells):
                farewell()


_farewells: dict[int, list[Callable[[], None]]] = {}


def at_very_end(farewell: Callable[[], Any]) -> None:
    """Has `farewell` run when this process ends, once and before those that were added earlier."""
    if os.getpid() not in _farewells:
        handler = _LastHandler()
        _farewells[os.getpid()] = handler.farewells
        atexit.register(handler)
    farewells = _farewells[os.getpid()]
    if farewell in farewells:
        farewells.remove(farewell)
    farewells.append(farewell)
