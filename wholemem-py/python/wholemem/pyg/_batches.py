"""Making PyG's batch of a subgraph."""

import copy
from collections.abc import Container, Sequence
from typing import Any

import torch

from .._errors import InvalidInputError
from ._changes import version
from ._inputs import Fields
from ._layout import Subgraph, layers
from ._options import Options
from ._outputs import Outputs
from ._readers import POOLED, POOLED_FIELD, Reader
from ._sources import store_of

_WATCHED = (POOLED, POOLED_FIELD)


def _identities(batch: Any, name: str) -> list[tuple[int, int | None]]:
    """They differ once the attribute has been replaced or changed in place."""
    return [(id(store[name]), version(store[name])) for store in batch.stores if name in store]


class Assembler:
    def __init__(
        self, template: Any, readers: Sequence[Reader], options: Options, fixed: Outputs
    ) -> None:
        self._template = template
        self._readers = readers
        self._options = options
        self._has_layers = options.pad or options.pool_last_hop is not None
        self._fixed = fixed
        self._fresh = Outputs(str(fixed.device))

    def assemble(self, subgraph: Subgraph) -> Any:
        """Reads the rows of the next batch. Collective if a reader is."""
        outputs = self._fixed if subgraph.padded else self._fresh
        rows: Fields = {}
        for reader in self._readers:
            rows.update(reader.read(subgraph, outputs))
        fields = subgraph.padded_fields(outputs) if subgraph.padded else {}
        for key, value in subgraph.fields.items():
            is_for_device = isinstance(value, torch.Tensor) and key[1] != "input_id"
            fields[key] = outputs.adopt(key, value) if is_for_device else value
        # An `n_id` or `e_id` of the data wins.
        fields.update(rows)

        batch = copy.copy(self._template)
        for (owner, name), value in fields.items():
            if value is not None:
                store_of(batch, owner)[name] = value
        for owner, ids in subgraph.ids.items():
            store = store_of(batch, owner)
            if isinstance(owner, str) and "num_nodes" in store:
                store["num_nodes"] = ids.size
            if isinstance(owner, tuple) and self._has_layers:
                ends = subgraph.ids[owner[0]].hops.sizes, subgraph.ids[owner[2]].hops.sizes
                store["layers"] = layers(store["edge_index"], ids.hops.sizes, *ends)
        if self._options.pad:
            batch.padded = subgraph.padded
        if self._options.pool_last_hop:
            batch.pooling = self._options.pool_last_hop
        return batch

    def transform(self, batch: Any, padded: bool) -> Any:
        transform = self._options.transform
        if transform is None:
            return batch
        # It also keeps them alive, so that no new tensor gets the identity of one.
        known = {id(value): value for store in batch.stores for value in store.values()}
        before = {name: _identities(batch, name) for name in _WATCHED}
        transformed = transform(batch)
        if not hasattr(transformed, "stores"):
            if not padded:
                return transformed
            raise InvalidInputError(
                f"with `pad=True`, `transform` must give a batch, not {type(transformed).__name__}"
            )
        changed = {name for name in _WATCHED if _identities(transformed, name) != before[name]}
        if self._options.pool_last_hop and POOLED in changed and POOLED_FIELD not in changed:
            raise InvalidInputError(
                f"`transform` changes `{POOLED}` but not `{POOLED_FIELD}`, which holds the "
                "neighbours' rows: change both, or the data itself"
            )
        if self._has_layers:
            _drop_stale_layers(transformed, known)
        if padded:
            self._fix_addresses(transformed, known)
        return transformed

    def _fix_addresses(self, batch: Any, known: Container[int]) -> None:
        """Gives the tensors that a transform has made fixed addresses too."""
        for index, store in enumerate(batch.stores):
            for name, value in list(store.items()):
                is_new = isinstance(value, torch.Tensor) and id(value) not in known
                if is_new and value.device == self._fixed.device:
                    store[name] = self._fixed.adopt((f"the transform's `{name}`", index), value)


def _drop_stale_layers(batch: Any, known: Container[int]) -> None:
    """They show the edges as they were sampled."""
    for store in batch.stores:
        is_ours = "layers" in store and id(store["layers"]) in known
        if is_ours and id(store.get("edge_index")) not in known:
            del store["layers"]
