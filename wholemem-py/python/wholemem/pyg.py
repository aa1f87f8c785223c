"""A feature store for PyTorch Geometric."""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from ._arguments import as_ids
from ._dtype import DType, as_dtype
from ._errors import InvalidInputError
from ._libraries import library_of
from ._settings import Cache, Settings, group_of
from ._table import Table
from ._tensors import TORCH_DTYPES

__all__ = ["FeatureStore"]

_MAX_ROWS = 2**40
_BLOCK_ROWS = 1 << 14


class _Feature(NamedTuple):
    table: Table
    row: tuple[int, ...]
    """The shape of a row, which the table holds flat."""


def _key(attr: TensorAttr) -> tuple[Any, str]:
    return attr.group_name, attr.attr_name


def _tensor(data: Any) -> torch.Tensor:
    library = library_of(data)
    array = library.convert(data)
    if isinstance(array, np.ndarray):
        if library.dtype(array) == "bfloat16":
            return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
        # torch takes no negative strides, and warns of read-only arrays, which are only read here.
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())
    return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def _flat(row: tuple[int, ...]) -> tuple[int, ...]:
    return (math.prod(row),) if row else ()


def _ids(index: Any, rows: int) -> torch.Tensor:
    index = slice(None) if index is None else index
    return torch.as_tensor(as_ids(library_of(index), index, rows))


def _rows_to_hold(index: Any, values: torch.Tensor) -> int:
    """The rows that an attribute's first put stands for, where its index goes by their number."""
    if isinstance(index, slice) and index.stop is None:
        return (index.start or 0) + len(values) * (index.step or 1)
    is_mask = str(getattr(index, "dtype", "")).endswith("bool")
    return len(index) if is_mask else _MAX_ROWS


def _fits(values: torch.Tensor, dtype: DType) -> bool:
    """Whether `dtype` holds `values`: floats up to rounding, and others exactly."""
    theirs = TORCH_DTYPES[dtype]
    if theirs is values.dtype:
        return True
    for block in values.detach().split(_BLOCK_ROWS):
        cast = block.to(theirs)
        if theirs.is_floating_point:
            kept = cast.isinf() == block.isinf()
        else:
            kept = (cast.to(block.dtype) == block) & ((cast < 0) == (block < 0))
        if not kept.all():
            return False
    return True


def _kind(dtype: DType) -> str:
    return "float" if "float" in dtype else "int" if "int" in dtype else "bool"


class FeatureStore(torch_geometric.data.FeatureStore):
    """Keeps each attribute in a `Table`, made with the keywords given here. Puts and gets are collective.

    A put with the index None takes the whole tensor, the same on every rank, or a `Table` as it is. With
    an index, each rank writes those rows; an attribute's first put sets their number. A get gives tensors
    on the group's device. A removal takes the whole attribute, whatever its index.

    Each keyword applies to the attributes that it fits: a float `dtype` to floats and an integer one to
    integers, if their values are in its range; `wire` to float32; and a cache's hotness or a
    partition's counts to attributes of that many rows.
    """

    def __init__(self, **settings: Unpack[Settings]) -> None:
        super().__init__()
        self._group = group_of(settings)
        self._settings: Settings = {**settings, "group": self._group}
        self._features: dict[tuple[Any, str], _Feature] = {}

    def _settings_for(self, values: torch.Tensor, rows: int) -> Settings:
        """The keywords for an attribute of `rows`, of which this rank has `values`. Collective."""
        settings = self._settings.copy()
        with self._group._preparing():
            own = as_dtype(values.dtype)
            wanted = own if settings.get("dtype") is None else as_dtype(settings["dtype"])
            fits = _kind(wanted) == _kind(own) and _fits(values, wanted)
        settings["dtype"] = own if self._group._native.max("put an attribute", not fits) else wanted
        if settings["dtype"] != "float32":
            settings["wire"] = None
        cache, partition = settings.get("cache"), settings.get("partition")
        if isinstance(cache, Cache) and cache.hotness is not None and len(cache.hotness) != rows:
            settings["cache"] = dataclasses.replace(cache, hotness=None)
        if np.iterable(partition) and not isinstance(partition, str) and sum(partition) != rows:
            settings["partition"] = None
        return settings

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        if isinstance(tensor, Table):
            if attr.index is not None:
                raise InvalidInputError("a Table is put as a whole, with the index None")
            self._features[_key(attr)] = _Feature(tensor, tensor.shape[1:])
        elif attr.index is None:
            self._features[_key(attr)] = self._put_whole(tensor)
        else:
            self._features[_key(attr)] = self._put_rows(
                tensor, attr.index, self._features.get(_key(attr))
            )
        return True

    def _put_whole(self, tensor: Any) -> _Feature:
        with self._group._preparing():
            values = _tensor(tensor)
            row = tuple(values.shape[1:])
            values = values.reshape(len(values), *_flat(row))
        return _Feature(Table.from_array(values, **self._settings_for(values, len(values))), row)

    def _put_rows(self, tensor: Any, index: Any, feature: _Feature | None) -> _Feature:
        with self._group._preparing():
            values = _tensor(tensor)
            rows = len(feature.table) if feature else _rows_to_hold(index, values)
            ids = _ids(index, rows)
            row = tuple(values.shape[ids.dim() :])
            values = values.reshape(ids.numel(), *_flat(row))
            if (
                feature
                and ids.numel()
                and _flat(row) == _flat(feature.row)
                and row not in (feature.row, _flat(row))
            ):
                raise InvalidInputError(
                    f"the rows have the shape {row}, but the attribute's have {feature.row}"
                )
            if feature and not _fits(values, feature.table.dtype):
                raise InvalidInputError(
                    f"the values do not fit the attribute, which is {feature.table.dtype}"
                )
        if feature is None:
            needed = max(0, int(ids.max()) + 1) if ids.numel() else 0
            rows = self._group._native.max("put an attribute", needed)
            feature = _Feature(Table((rows, *_flat(row)), **self._settings_for(values, rows)), row)
        feature.table.scatter(ids.reshape(-1), values)
        return feature

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """As `put_tensor`. PyG's own would first remove the attribute, with the rows that are to stay."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: TensorAttr) -> torch.Tensor | None:
        return self._multi_get_tensor([attr])[0]

    def _multi_get_tensor(self, attrs: list[TensorAttr]) -> list[torch.Tensor | None]:
        # Every rank gathers from every collective table, in one order, whatever its own batch holds.
        found: list[torch.Tensor | None] = [None] * len(attrs)
        for key, (table, row) in self._features.items():
            places = [place for place, attr in enumerate(attrs) if _key(attr) == key]
            try:
                wanted = [_ids(attrs[place].index, len(table)) for place in places]
                flat = [ids.reshape(-1).to(wanted[0].device) for ids in wanted] or [torch.empty(0)]
            except Exception as error:
                table._refuse_gather(error)
                raise
            if places or table._collective:
                rows = table.gather(flat[0] if len(flat) == 1 else torch.cat(flat))
                for place, ids, part in zip(
                    places, wanted, rows.split(list(map(len, flat))), strict=False
                ):
                    found[place] = part.reshape((*ids.shape, *row))
        return found

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        return self._features.pop(_key(attr), None) is not None

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        feature = self._features.get(_key(attr))
        if feature is None:
            return None
        whole = attr.index is None or not attr.is_set("index")
        return (
            *((len(feature.table),) if whole else _ids(attr.index, len(feature.table)).shape),
            *feature.row,
        )

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """The attributes, in the order in which they were put."""
        return [TensorAttr(group_name, attr_name) for group_name, attr_name in self._features]

    def __len__(self) -> int:
        return len(self._features)
