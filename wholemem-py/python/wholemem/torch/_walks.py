"""Learning what a model does to its parameters, from inside a module that has none.

`model.zero_grad()` and `model.requires_grad_()` call nothing on a submodule but `named_modules`, on
their way through `parameters()`. So an embedding looks up the stack from there. That works for any
parent, whenever and however it got the embedding, and changes nothing in torch or in the parent.
"""

import dis
import functools
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_WALKING = {"named_modules", "_named_members", "named_parameters", "parameters"}
_IN_PLACE = {"zero_", "mul_", "div_", "add_", "clamp_"}


class Walk(NamedTuple):
    """One pass over the parameters of `root`."""

    root: torch.nn.Module
    caller: str
    """The function of torch's that makes it, or "" for the program's own."""
    arguments: dict[str, Any]
    changes: frozenset[str] = frozenset()
    """Which of "requires_grad" and "grad" the program's loop changes."""


@functools.lru_cache(256)
def _changed_in_loop(code: CodeType, offset: int) -> frozenset[str]:
    """As `Walk.changes`, for the `for` loop that takes its next item at `offset` of `code`."""
    instructions = list(dis.get_instructions(code))
    loop = [op for op in instructions if op.offset <= offset][-1]
    if loop.opname != "FOR_ITER":
        return frozenset()
    body = [op for op in instructions if loop.offset < op.offset < loop.argval]
    changed = {op.argval for op in body if op.opname == "STORE_ATTR"}
    used = {op.argval for op in body if op.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if "requires_grad_" in used:
        changed.add("requires_grad")
    if "grad" in used and used & _IN_PLACE:
        changed.add("grad")
    return frozenset(changed & {"requires_grad", "grad"})


def parameter_walk(frame: FrameType | None) -> Walk | None:
    """The walk over parameters that has led to `frame`, which calls `named_modules`, if any."""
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
        return Walk(root, "", {}, _changed_in_loop(frame.f_code, frame.f_lasti))
    return Walk(root, frame.f_code.co_name, frame.f_locals)
