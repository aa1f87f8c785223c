"""The end of the process: after everything that the program itself does at exit."""

import atexit
import os
from collections.abc import Callable
from typing import Any

from . import _native


class _LastHandler:
    """An atexit handler that does its work when it is deleted.

    atexit lets go of its handlers once it has run them all. So a program can save from a handler of
    its own, whenever it has registered that.
    """

    def __init__(self) -> None:
        self.process = os.getpid()
        self.callbacks: list[Callable[[], None]] = []

    def __call__(self) -> None:
        pass

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self.process == getpid():
            _native.prepare_exit()
            for callback in reversed(self.callbacks):
                callback()


# By process, since a forked child must not run its parent's.
_callbacks: dict[int, list[Callable[[], None]]] = {}


def at_very_end(callback: Callable[[], Any]) -> None:
    """Has `callback` run once when this process ends, before those that were added earlier."""
    if os.getpid() not in _callbacks:
        handler = _LastHandler()
        _callbacks[os.getpid()] = handler.callbacks
        atexit.register(handler)
    callbacks = _callbacks[os.getpid()]
    if callback in callbacks:
        callbacks.remove(callback)
    callbacks.append(callback)
