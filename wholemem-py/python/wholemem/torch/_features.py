"""What a collection is called with, and joining the features of one width into one batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._errors import InvalidInputError, UnsupportedError
from .._libraries import Raw, current_stream
from .._table import Table
from .._tensors import raw_tensor
from . import _ops

RawFeature = tuple[int, Raw, Raw | None, int, int]
"""A section, its ids, its offsets, the first of those, and its number of bags."""


class Feature(NamedTuple):
    """Its tensors are contiguous, and lie on the group's device."""

    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    origin: int = 0
    """The first offset."""

    def bags(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - 1


def _as_integers(data: Any, what: str, name: str, device: torch.device) -> torch.Tensor:
    try:
        tensor = data if isinstance(data, torch.Tensor) else torch.as_tensor(data)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise InvalidInputError(
            f"the {what} of {name!r} are a {type(data).__name__} that makes no tensor ({cause}): "
            "a feature is ids, or a tuple of ids and offsets"
        ) from cause
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex())
        # An empty list has a float type that nobody chose.
        if (tensor.dtype is torch.bool or not is_integer) and tensor.numel() > 0:
            raise InvalidInputError(f"the {what} of {name!r} must be integers, not {tensor.dtype}")
        tensor = tensor.long()
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()


def _as_feature(name: str, given: Any, mode: str | None, device: torch.device) -> Feature:
    if not isinstance(given, tuple):
        ids = _as_integers(given, "ids", name, device)
        if mode is not None and ids.dim() not in (1, 2):
            raise InvalidInputError(
                f"the ids of {name!r} have shape {tuple(ids.shape)}, but without offsets they are "
                "one for each bag, or have the shape (bags, ids in a bag)"
            )
        return Feature(ids)
    if mode is None:
        raise InvalidInputError(
            f"{name!r} is a tuple, as of ids and offsets, but the collection has no `mode` to "
            "pool by"
        )
    if len(given) not in (2, 3):
        raise InvalidInputError(f"{name!r} must be ids, (ids, offsets) or (ids, offsets, weights)")
    weights = given[2] if len(given) == 3 else None
    if given[1] is None:
        feature = _as_feature(name, given[0], mode, device)
    else:
        ids = _as_integers(given[0], "ids", name, device)
        feature = Feature(ids, _as_integers(given[1], "offsets", name, device))
    return _checked(name, feature, weights, mode)


def _checked(name: str, feature: Feature, weights: Any, mode: str) -> Feature:
    ids, offsets, _, origin = feature
    if offsets is not None and (ids.dim() != 1 or offsets.dim() != 1 or offsets.shape[0] == 0):
        raise InvalidInputError(
            f"{name!r} needs one list of ids, and one of offsets that has an entry more than there "
            f"are bags, not the shapes {tuple(ids.shape)} and {tuple(offsets.shape)}"
        )
    if weights is None:
        return feature
    if mode != "sum":
        raise InvalidInputError(f"{name!r} has weights, which only a sum takes, not a {mode}")
    weights = torch.as_tensor(weights).to(ids.device, torch.float32)
    if weights.shape != ids.shape:
        raise InvalidInputError(
            f"the weights of {name!r} have shape {tuple(weights.shape)}, "
            f"but its ids have {tuple(ids.shape)}"
        )
    return Feature(ids, offsets, weights, origin)


def _of_keyed_jagged(batch: Any, mode: str | None, device: torch.device) -> dict[str, Feature]:
    """The features of TorchRec's `KeyedJaggedTensor`, whose bags lie feature by feature."""
    names = batch.keys()
    if len(set(names)) < len(names):
        raise InvalidInputError("the KeyedJaggedTensor has a key twice")
    if mode is not None and batch.variable_stride_per_key():
        raise UnsupportedError(
            "the keys of the KeyedJaggedTensor differ in their batch sizes: give a dict of "
            "(ids, offsets)"
        )
    values = _as_integers(batch.values(), "values", "KeyedJaggedTensor", device)
    starts = batch.offset_per_key()
    if mode is None:
        return {name: Feature(values[starts[i] : starts[i + 1]]) for i, name in enumerate(names)}
    offsets = _as_integers(batch.offsets(), "offsets", "KeyedJaggedTensor", device)
    weights = batch.weights_or_none()
    bags = batch.stride()
    features = {}
    for i, name in enumerate(names):
        own = slice(starts[i], starts[i + 1])
        feature = Feature(values[own], offsets[i * bags : (i + 1) * bags + 1], None, starts[i])
        features[name] = _checked(name, feature, None if weights is None else weights[own], mode)
    return features


def as_features(batch: Any, mode: str | None, device: torch.device) -> dict[str, Feature]:
    if isinstance(batch, Mapping):
        return {name: _as_feature(name, given, mode, device) for name, given in batch.items()}
    if hasattr(batch, "offset_per_key"):
        return _of_keyed_jagged(batch, mode, device)
    raise InvalidInputError(
        f"a collection takes a dict of ids by name, or a KeyedJaggedTensor, not "
        f"{type(batch).__name__}"
    )


class Sizes(NamedTuple):
    """Of each feature in a joined batch."""

    ids: list[int]
    rows: list[int]


def sizes_of(features: list[Feature], pooled: bool) -> Sizes:
    ids = [feature.ids.numel() for feature in features]
    return Sizes(ids, [feature.bags() for feature in features] if pooled else ids)


def as_raw(
    sections: list[int], features: list[Feature], pooled: bool, gpu: int | None
) -> list[RawFeature]:
    listed: list[RawFeature] = []
    for section, feature in zip(sections, features, strict=True):
        offsets = None if feature.offsets is None else raw_tensor(feature.offsets, gpu)
        bags = feature.bags() if pooled else 0
        listed.append((section, raw_tensor(feature.ids, gpu), offsets, feature.origin, bags))
    return listed


def join(
    table: Table, like: torch.Tensor, listed: list[RawFeature], sizes: Sizes, pooled: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The features' ids in `table`, back to back, and if they are `pooled` their offsets."""
    gpu = table._gpu
    ids = like.new_empty(sum(sizes.ids), dtype=torch.int64)
    offsets = ids.new_empty(1 + sum(sizes.rows)) if pooled else None
    raw_offsets = None if offsets is None else raw_tensor(offsets, gpu)
    table._native.join_ids(listed, raw_tensor(ids, gpu), raw_offsets, current_stream(gpu))
    return ids, offsets


def joined_weights(features: list[Feature]) -> torch.Tensor | None:
    """Ones stand in for those that a feature lacks, if any has some."""
    if all(feature.weights is None for feature in features):
        return None
    parts = []
    for ids, _, weights, _ in features:
        parts.append(torch.ones_like(ids, dtype=torch.float32) if weights is None else weights)
    return torch.cat([part.reshape(-1) for part in parts])


def _listed(
    ids: list[torch.Tensor], offsets: list[torch.Tensor | None], origins: list[int]
) -> list[Feature]:
    features = []
    for values, bounds, origin in zip(ids, offsets, origins, strict=True):
        bounds = None if bounds is None else bounds.contiguous()
        features.append(Feature(values.contiguous(), bounds, None, origin))
    return features


def _join(anchor: torch.Tensor, key: int, sections: list[int], pooled: bool, *lists: Any) -> Any:
    table = _ops.embedding_of(key).table
    with table._gather_entry:
        features = _listed(*lists)
        listed = as_raw(sections, features, pooled, table._gpu)
        ids, offsets = join(table, anchor, listed, sizes_of(features, pooled), pooled)
    return ids, ids.new_empty(0) if offsets is None else offsets


def _joined(anchor: torch.Tensor, key: int, sections: list[int], pooled: bool, *lists: Any) -> Any:
    sizes = sizes_of(_listed(*lists), pooled)
    ids = anchor.new_empty(sum(sizes.ids), dtype=torch.int64)
    return ids, ids.new_empty(1 + sum(sizes.rows) if pooled else 0)


join_op = _ops.define(
    "join_ids",
    "(Tensor anchor, int key, int[] sections, bool pooled, Tensor[] ids, Tensor?[] offsets, "
    "SymInt[] origins) -> (Tensor, Tensor)",
    _join,
    _joined,
)
