"""A table as a module."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, Unpack

import torch

from .._arguments import as_ids, natural
from .._errors import InvalidInputError
from .._init import warn_if_outgrown
from .._libraries import library_of
from .._settings import Settings
from .._step import Gradients, Shares
from .._table import Table
from .._tensors import TORCH_DTYPES
from ._anchor import CLIPPING_ADVICE, Anchor
from ._walks import parameter_walk

_WARNINGS = {
    "state_dict": (
        "state_dict holds neither the rows of a wholemem embedding nor its optimizer's states: "
        "save them with that optimizer's `save(folder)`, and restore them with `load(folder)`"
    ),
    "optimizer": (
        "a wholemem embedding got gradients, but no optimizer trains it: give it to one of "
        "wholemem.torch, or freeze it with `requires_grad_(False)`"
    ),
    "clipping": (
        "`parameters()` does not list a wholemem embedding, so it is not clipped: "
        f"{CLIPPING_ADVICE}"
    ),
    "freezing": (
        "`parameters()` does not list a wholemem embedding, so it is not frozen or thawed with "
        "them: call `requires_grad_` on the model, or on the embedding to say what it should do"
    ),
    "zeroing": (
        "`parameters()` does not list a wholemem embedding, so its gradients are not zeroed or "
        "scaled with theirs: call `zero_grad` on the model or on its optimizer, or scale the loss"
    ),
    "moving": (
        "a wholemem embedding is not cast or moved with its model: give it `dtype=` or "
        "`location=` when it is made, and choose the device in `wholemem.init`"
    ),
}

_alive: "weakref.WeakSet[Embedding]" = weakref.WeakSet()


def _dense_parameters(root: torch.nn.Module) -> list[torch.nn.Parameter]:
    """As `root.parameters()`, which an embedding would take for another walk."""
    found: list[torch.nn.Parameter] = []
    for module in root.modules():
        found.extend(each for each in module._parameters.values() if each is not None)
    return found


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        ids: torch.Tensor,
        embedding: "Embedding",
        dtype: torch.dtype | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.embedding = embedding
        return embedding.table.gather(ids, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        ctx.embedding._receive(ctx.saved_tensors[0], gradients)
        return (None,) * 4


class Embedding(torch.nn.Module):
    """A trainable table, which starts as N(0, 1). Collective, and takes the keywords of `Table`.

    It is no parameter: DDP, `state_dict` and torch's optimizers leave it alone. An optimizer of
    `wholemem.torch` trains and saves it. `zero_grad` and `requires_grad_` of any parent reach it.

    Args:
        padding_idx: A row that starts as zeros and is never updated.
        seed: By default, drawn from torch's generator on rank 0. The rows depend on nothing else.
    """

    table: Table
    # The ids of each named table, if `table` holds several back to back.
    _sections: dict[str, range] | None = None

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        seed: int | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        table = Table((rows, dim), **settings)
        with table.group._entry:
            self._adopt(table, padding_idx)
            if seed is None:
                seed = int(torch.randint(2**62, (), device="cpu"))
            seed = natural(seed, "the seed")
        seeds = table.group._native.all_gather(seed.to_bytes(8))
        table._native.fill_normal(int.from_bytes(seeds[0]), 0.0, 1.0)
        if self.padding_idx is not None:
            table.scatter([self.padding_idx], 0)

    @classmethod
    def from_table(cls, table: Table, *, padding_idx: int | None = None) -> Self:
        """Trains `table` itself, from the rows that it has."""
        if not isinstance(table, Table):
            raise InvalidInputError(
                f"`table` must be a wholemem table, not {type(table).__name__}: "
                "make one with `wholemem.Table.from_array`"
            )
        embedding = cls.__new__(cls)
        embedding._adopt(table, padding_idx)
        return embedding

    def _adopt(self, table: Table, padding_idx: int | None) -> None:
        super().__init__()
        if padding_idx is not None and not -len(table) <= padding_idx < len(table):
            raise InvalidInputError(f"padding_idx {padding_idx} lies outside {len(table)} rows")
        self.table = table
        self.padding_idx = None if padding_idx is None else padding_idx % len(table)
        self._anchor = Anchor(Gradients(table, self.padding_idx), table.group.device)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._warned: set[str] = set()
        # Whether the program has frozen or thawed this module itself, and not through a parent.
        self._set_directly = False
        # The model whose parameters the program has gone through since the last lookup.
        self._walked: weakref.ref[torch.nn.Module] | None = None
        self._walked_to_freeze = False
        _alive.add(self)

    @torch.compiler.disable
    def forward(self, ids: Any) -> torch.Tensor:
        """The rows of `ids`, as `Table.gather` gives them."""
        with self.table._gather_entry:
            self._before_lookup()
            ids = self._as_tensor(ids)
        return Lookup.apply(self._anchor.tensor, ids, self, None)

    def _before_lookup(self) -> None:
        warn_if_outgrown(self.table.group)
        if self._walked is not None:
            self._compare_with_walked()

    def _as_tensor(self, ids: Any) -> torch.Tensor:
        """`ids` as a tensor that autograd can save. A mask becomes its ids."""
        if not isinstance(ids, torch.Tensor):
            library = library_of(ids)
            # A copy, since autograd cannot see another library change the ids.
            return torch.as_tensor(library.copy(as_ids(library, ids, len(self.table))))
        if ids.dtype is torch.bool and ids.shape == (len(self.table),):
            return ids.nonzero()[:, 0]
        return ids

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the table."""
        self._anchor.tensor.requires_grad_(requires_grad)
        self._set_directly = True
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients since the last step."""
        self._anchor.gradients.clear()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """As torch's. Here the embedding also learns what a parent does to its parameters."""
        walk = parameter_walk(sys._getframe(1))
        if walk is None:
            return super().named_modules(*args, **kwargs)
        if walk.caller == "zero_grad":
            self.zero_grad()
        elif walk.caller == "requires_grad_":
            self._anchor.tensor.requires_grad_(walk.arguments["requires_grad"])
            self._set_directly = False
            self._walked = None
            self._walked_to_freeze = False
        elif walk.caller.startswith("clip_grad_"):
            if self._anchor.gradients:
                self._warn_once("clipping")
        elif not walk.caller:
            self._walked = weakref.ref(walk.root)
            self._walked_to_freeze |= "requires_grad" in walk.changes
            if "grad" in walk.changes and self._anchor.gradients:
                self._warn_once("zeroing")
        return super().named_modules(*args, **kwargs)

    def _compare_with_walked(self) -> None:
        """Warns if the program's loop over `parameters()` seems meant for the table too."""
        root = self._walked() if self._walked else None
        self._walked = None
        dense = [] if root is None else _dense_parameters(root)
        trained = [parameter for parameter in dense if parameter.requires_grad]
        if self._anchor.tensor.requires_grad:
            all_differ = len(trained) == 0
        else:
            all_differ = len(trained) == len(dense)
        if (self._walked_to_freeze or (dense and all_differ)) and not self._set_directly:
            self._warn_once("freezing")
        if trained and self._anchor.gradients and all(each.grad is None for each in trained):
            self._warn_once("zeroing")

    def _receive(
        self, ids: torch.Tensor, gradients: torch.Tensor, shares: Shares | None = None
    ) -> None:
        if not self._anchor.tensor.requires_grad:
            return
        if self._optimizers:
            self._anchor.gradients.add(ids, gradients, shares)
        else:
            self._warn_once("optimizer")

    def _warn_once(self, topic: str) -> None:
        """One warning stands for all embeddings that exist by now."""
        if topic not in self._warned:
            for embedding in _alive:
                embedding._warned.add(topic)
            warnings.warn(_WARNINGS[topic], stacklevel=3)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._warn_once("state_dict")
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._warn_once("state_dict")
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Self:
        before = torch.empty(
            0, dtype=TORCH_DTYPES[self.table.dtype], device=self.table.group.device
        )
        after = fn(before)
        if after.dtype != before.dtype or after.device != before.device:
            self._warn_once("moving")
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # The table comes first, since it is what tells why this cannot be pickled.
        return {"table": self.table, **vars(self)}

    def extra_repr(self) -> str:
        return repr(self.table)
