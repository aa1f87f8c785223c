"""Embeddings, as tables with optimizers."""

import functools
import operator
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _native
from .._collective import Call, Entry, call_in_order, combined
from .._errors import InvalidInputError
from .._gradients import Gradients
from .._libraries import current_stream
from .._settings import Partition, RoundRobin
from .._step import as_batch, check_method, hyperparameters
from .._table import Table
from ..torch._walks import parameter_walk
from ._cache import WholeMemoryCachePolicy as WholeMemoryCachePolicy
from ._cache import create_builtin_cache_policy as create_builtin_cache_policy
from ._cache import create_wholememory_cache_policy as create_wholememory_cache_policy
from ._cache import destroy_wholememory_cache_policy as destroy_wholememory_cache_policy
from ._sources import Expected, FileList, shape_of
from .comm import WholeMemoryCommunicator
from .tensor import WholeMemoryTensor, make_table

_PARAMETERS = {"weight_decay", "epsilon", "beta1", "beta2", "adam_w", "alpha"}


class WholeMemoryEmbedding:
    """A tensor that may have a cache and an optimizer."""

    def __init__(self, tensor: WholeMemoryTensor, gather_sms: int = -1) -> None:
        self._tensor = tensor
        self._multiprocessors = gather_sms if gather_sms > 0 else None
        self._optimizer: _native.Optimizer | None = None
        self._stepper: _native.OptimizerSet | None = None
        self._settings: dict[str, Any] = {}
        self._gradients = Gradients(tensor.table)

        self.dummy_input = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.need_apply = False

    @property
    def _entry(self) -> Entry:
        return self._tensor.table.group._entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    def dim(self) -> int:
        return self._tensor.dim()

    def need_grad(self) -> bool:
        return self._optimizer is not None

    def gather(
        self,
        indice: torch.Tensor,
        *,
        is_training: bool = False,
        force_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """The rows of `indice`. A negative id reads as zeros."""
        table = self._tensor.table
        if self._multiprocessors is not None:
            prefetch = table.prefetch(
                indice, force_dtype, padding=True, multiprocessors=self._multiprocessors
            )
            rows = prefetch.wait()
        else:
            rows = table.gather(indice, dtype=force_dtype, padding=True)
        if is_training and self.need_grad():
            self.need_apply = True
            rows.requires_grad_()
        return rows

    def add_gradients(self, indice: torch.Tensor, grad_outputs: torch.Tensor) -> None:
        """Keeps a copy of gradients for the next step."""
        self._gradients.add(indice, grad_outputs)

    def apply_gradients(self, lr: float) -> None:
        """Takes a step. Collective, also on ranks that have no gradients."""
        group = self._tensor.table.group
        with self._entry:
            if self._stepper is None:
                raise InvalidInputError("the embedding has no optimizer")
            numbers = hyperparameters({**self._settings, "lr": float(lr)}, group)
            stream = current_stream(group._gpu)
            batch = as_batch([self._gradients], [numbers], stream)
        self._stepper.step(batch.tables, None, stream, False)
        self._gradients.clear()
        self.need_apply = False

    def set_adjust_cache(self, adjust_cache: bool) -> None:
        """Does nothing: the cache always learns."""

    def writeback_all_cache(self) -> None:
        """Does nothing: whatever reads the table itself writes the cache back first."""

    def drop_all_cache(self) -> None:
        """Empties the cache. Collective."""
        with self._tensor.table.edit():
            pass

    def get_embedding_tensor(self) -> WholeMemoryTensor:
        return self._tensor

    def get_optimizer_state_names(self) -> list[str]:
        return list(self._states())

    def get_optimizer_state(self, state_name: str) -> WholeMemoryTensor:
        states = self._states()
        if state_name not in states:
            raise InvalidInputError(f"the state {state_name!r} is none of {list(states)}")
        return states[state_name]

    def _states(self) -> dict[str, WholeMemoryTensor]:
        if self._optimizer is None:
            return {}
        comm = self._tensor.get_comm()
        states = {}
        for name, native in self._optimizer.states():
            states[name] = WholeMemoryTensor(Table._over(native, comm.group), comm)
        return states

    def _by_prefix(self, file_prefix: str, with_rows: bool) -> dict[str, WholeMemoryTensor]:
        """The rows and each state, by the prefix of their part files."""
        tensors = {"embedding_tensor": self._tensor} if with_rows else {}
        tensors.update(self._states())
        return {f"{file_prefix}_{name}": tensor for name, tensor in tensors.items()}

    def save(self, file_prefix: str) -> None:
        """Writes WholeGraph's part files of the rows and of each state."""
        with self._entry:
            tensors = self._by_prefix(file_prefix, with_rows=True)
        for prefix, tensor in tensors.items():
            tensor.to_file_prefix(prefix)

    def load(
        self, file_prefix: str, *, ignore_embedding: bool = False, part_count: int | None = None
    ) -> None:
        """Loads what `save` wrote on `part_count` ranks, by default as many as there are now."""
        with self._entry:
            tensors = self._by_prefix(file_prefix, with_rows=not ignore_embedding)
        # Rows without their states would train on wrongly, so nothing is loaded unless all can be.
        for prefix, tensor in tensors.items():
            tensor.table._native.check_files(tensor._part_files(prefix, part_count))
        for prefix, tensor in tensors.items():
            tensor.from_file_prefix(prefix, part_count)


def _entry_of(embeddings: Sequence[Any]) -> Entry:
    """The entry to calls on `embeddings`, some of which may be something else by mistake."""
    entries = [each._entry for each in embeddings if isinstance(each, WholeMemoryEmbedding)]
    return combined(entries)


def _check_type(value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidInputError(f"a {kind.__name__} is needed, not {type(value).__name__}")


class WholeMemoryOptimizer:
    """One rule, for any number of embeddings."""

    def __init__(self, optimizer_type: str, param_dict: dict[str, Any]) -> None:
        unknown = param_dict.keys() - _PARAMETERS
        if unknown:
            raise InvalidInputError(f"an optimizer has no parameter {min(unknown)!r}")
        is_adamw = optimizer_type == "adam" and param_dict.get("adam_w")
        self._method = "adamw" if is_adamw else optimizer_type
        self._settings = {
            **param_dict,
            "betas": (param_dict.get("beta1", 0.9), param_dict.get("beta2", 0.999)),
            "eps": param_dict.get("epsilon", 1e-8),
            "stochastic_rounding": False,
        }
        self.embeddings: list[WholeMemoryEmbedding] = []

    def add_embedding(self, wm_embedding: WholeMemoryEmbedding) -> None:
        """Trains it too. Collective."""
        with wm_embedding._entry:
            if wm_embedding.need_grad():
                raise InvalidInputError("the embedding has an optimizer already")
            check_method(self._method)
        table = wm_embedding._tensor.table
        wm_embedding._optimizer = _native.Optimizer(table._native, self._method)
        wm_embedding._stepper = _native.OptimizerSet([wm_embedding._optimizer])
        wm_embedding._settings = self._settings
        wm_embedding.dummy_input.requires_grad_()
        self.embeddings.append(wm_embedding)

    def step(self, lr: float) -> None:
        """Applies the gradients of every embedding. Collective."""
        steps = [
            Call(embedding._entry, functools.partial(embedding.apply_gradients, lr))
            for embedding in self.embeddings
        ]
        call_in_order(steps)


class EmbeddingLookupFn(torch.autograd.Function):
    """A gather whose gradients go to the embedding."""

    @staticmethod
    def forward(
        ctx: Any,
        indice: torch.Tensor,
        dummy_input: torch.Tensor,
        wm_embedding: WholeMemoryEmbedding,
        is_training: bool = False,
        force_dtype: torch.dtype | None = None,
    ) -> Any:
        with wm_embedding._tensor.table._gather_entry:
            ctx.save_for_backward(indice)
            ctx.embedding = None
            if is_training and wm_embedding.need_grad():
                ctx.embedding = wm_embedding
                wm_embedding.need_apply = True
        return wm_embedding.gather(indice, force_dtype=force_dtype)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, ...]:
        if ctx.embedding is not None:
            ctx.embedding.add_gradients(ctx.saved_tensors[0], gradients)
        return (None,) * len(ctx.needs_input_grad)


class WholeMemoryEmbeddingModule(torch.nn.Module):
    """An embedding as a layer. In training mode, its gradients go to its optimizer."""

    def __init__(self, wm_embedding: WholeMemoryEmbedding) -> None:
        super().__init__()
        self.wm_embedding = wm_embedding
        self._warned: set[str] = set()

    def forward(self, indice: torch.Tensor, force_dtype: torch.dtype | None = None) -> torch.Tensor:
        embedding = self.wm_embedding
        if self.training and embedding.need_grad():
            return EmbeddingLookupFn.apply(
                indice, embedding.dummy_input, embedding, True, force_dtype
            )
        return embedding.gather(indice, force_dtype=force_dtype)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """As torch's. It warns if a parent does to its parameters what the embedding misses."""
        walk = parameter_walk(sys._getframe(1))
        if walk is None:
            return super().named_modules(*args, **kwargs)
        if walk.caller == "requires_grad_" and not walk.arguments["requires_grad"]:
            self._warn_once("is not frozen by `requires_grad_(False)`: call `eval()` on its module")
        elif walk.caller == "zero_grad" and self.wm_embedding._gradients:
            self._warn_once(
                "keeps its gradients through `zero_grad`: use `wholemem.torch.Embedding`"
            )
        elif walk.caller.startswith("clip_grad_") and self.wm_embedding._gradients:
            self._warn_once(
                "is not clipped with its model: clip the rows that it returns, as in "
                "`rows.register_hook(lambda grad: grad.clamp(-1, 1))`"
            )
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._warn_once("is not in `state_dict`: call its `save(file_prefix)`")
        super()._save_to_state_dict(*args, **kwargs)

    def _warn_once(self, what: str) -> None:
        if self.wm_embedding.need_grad() and what not in self._warned:
            self._warned.add(what)
            warnings.warn(f"as in WholeGraph, a WholeMemoryEmbedding {what}", stacklevel=3)


def _fill_xavier(tensor: WholeMemoryTensor) -> None:
    with tensor.table.edit():
        rows, _ = tensor.get_local_tensor()
        if rows.numel():
            torch.nn.init.xavier_uniform_(rows)


def create_embedding(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Sequence[int] | None = None,
    random_init: bool = False,
    gather_sms: int = -1,
    round_robin_size: int = 0,
    optimizer: WholeMemoryOptimizer | None = None,
) -> WholeMemoryEmbedding:
    """An embedding of zeros, or with `random_init` a Xavier start for each shard."""
    with comm.group._entry:
        if cache_policy is not None:
            _check_type(cache_policy, WholeMemoryCachePolicy)
        if optimizer is not None:
            _check_type(optimizer, WholeMemoryOptimizer)
        memory_type = str(memory_type or "auto")
        random_init = bool(random_init)
        gather_sms = operator.index(gather_sms)
        partition: Partition = embedding_entry_partition
        if partition is None and round_robin_size:
            partition = RoundRobin(round_robin_size)
            if memory_type == "continuous":
                memory_type = "chunked"
        # Gathers on the other memory types are one-sided, and a write-back cache would end that.
        can_write_back = (
            memory_type in ("distributed", "hierarchy")
            and memory_location == "cpu"
            and comm.group._gpu is not None
            and dtype in (torch.float32, torch.float16, torch.bfloat16)
        )
    cache = None
    if cache_policy is not None:
        cache = cache_policy._cache_for(comm.group, memory_type, can_write_back)
    table = make_table(
        comm, memory_type, memory_location, sizes, dtype=dtype, partition=partition, cache=cache
    )
    tensor = WholeMemoryTensor(table, comm, cached=cache is not None)
    embedding = WholeMemoryEmbedding(tensor, gather_sms)
    if random_init:
        _fill_xavier(tensor)
    if optimizer is not None:
        optimizer.add_embedding(embedding)
    return embedding


def create_embedding_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: FileList,
    dtype: torch.dtype,
    last_dim_size: int | None = None,
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Sequence[int] | None = None,
    gather_sms: int = -1,
    round_robin_size: int = 0,
    file_format: str = "binary",
    expected_entry_count: int | None = None,
    expected_shape: Sequence[int] | None = None,
    fail_on_dtype_mismatch: bool = False,
    optimizer: WholeMemoryOptimizer | None = None,
) -> WholeMemoryEmbedding:
    """An embedding of the files' rows."""
    with comm.group._entry:
        expected = Expected(expected_entry_count, expected_shape, fail_on_dtype_mismatch)
        sizes = shape_of(filelist, file_format, dtype, last_dim_size, expected)
    if len(sizes) == 1:
        sizes.append(1)
    embedding = create_embedding(
        comm,
        memory_type,
        memory_location,
        dtype,
        sizes,
        cache_policy=cache_policy,
        embedding_entry_partition=embedding_entry_partition,
        gather_sms=gather_sms,
        round_robin_size=round_robin_size,
        optimizer=optimizer,
    )
    embedding._tensor.from_filelist(filelist, file_format=file_format)
    return embedding


def destroy_embedding(wm_embedding: WholeMemoryEmbedding) -> None:
    """Frees the rows and the states. Collective."""
    for tensor in (wm_embedding._tensor, *wm_embedding._states().values()):
        tensor.table.close()


def create_wholememory_optimizer(
    embeddings: Any = None, optimizer_type: Any = None, param_dict: dict[str, Any] | None = None
) -> WholeMemoryOptimizer:
    """An optimizer for one embedding or a list. Collective.

    The older form of the call names no embedding, and starts with the type.
    """
    if isinstance(embeddings, str):
        return WholeMemoryOptimizer(embeddings, optimizer_type or param_dict or {})
    if isinstance(embeddings, WholeMemoryEmbedding):
        embeddings = [embeddings]
    embeddings = list(embeddings or ())
    with _entry_of(embeddings):
        for embedding in embeddings:
            _check_type(embedding, WholeMemoryEmbedding)
        optimizer = WholeMemoryOptimizer(optimizer_type, param_dict or {})
    additions = [
        Call(embedding._entry, functools.partial(optimizer.add_embedding, embedding))
        for embedding in embeddings
    ]
    call_in_order(additions)
    return optimizer


def destroy_wholememory_optimizer(optimizer: WholeMemoryOptimizer) -> None:
    """Lets go of its embeddings, which keep their states."""
    optimizer.embeddings.clear()
