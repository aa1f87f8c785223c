"""Learning what a model does to its parameters, from inside a module that has none.

`model.zero_grad()` and `model.requires_grad_()` call nothing on a submodule but `named_modules`, on their
way through `parameters()`. So an embedding looks up the stack from there. That works for any parent,
whenever and however it got the embedding, and changes nothing in torch or in the parent.
"""

from types import FrameType
from typing import Any, NamedTuple

import torch

_WALKING = {"named_modules", "_named_members", "named_parameters", "parameters"}


class Walk(NamedTuple):
    """One pass over the parameters of `root`."""

    root: torch.nn.Module
    caller: str
    """The function of torch's that makes it, or "" for the program's own."""
    arguments: dict[str, Any]


def parameter_walk(frame: FrameType | None) -> Walk | None:
    """The walk that has led to `frame`, which calls `named_modules`. None if it is not for parameters."""
    root = None
    while frame is not None and frame.f_code.co_name in _WALKING:
        if frame.f_code.co_name == "named_parameters":
            root = frame.f_locals.get("self")
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name == "<listcomp>":
        frame = frame.f_back
    if frame is None or root is None:
        return None
    if not frame.f_globals.get("__name__", "").startswith("torch.nn."):
        return Walk(root, "", {})
    return Walk(root, frame.f_code.co_name, frame.f_locals)
