"""A feature store for PyTorch Geometric."""

import math
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from ._arguments import as_ids
from ._libraries import library_of
from ._settings import Settings, group_of
from ._table import Table

__all__ = ["FeatureStore"]


class _Feature(NamedTuple):
    table: Table
    row: tuple[int, ...]
    """The shape of a row, which the table holds flat."""


def _key(attr: TensorAttr) -> tuple[Any, str]:
    return attr.group_name, attr.attr_name


def _ids(index: Any, rows: int) -> torch.Tensor:
    index = slice(None) if index is None else index
    return torch.as_tensor(as_ids(library_of(index), index, rows))


class FeatureStore(torch_geometric.data.FeatureStore):
    """Keeps each attribute in a `Table`, made with the keywords given here. Puts and gets are collective.

    A put with the index None takes the whole tensor, the same on every rank, or a `Table` as it is. With
    an index, each rank writes those rows. A get gives tensors on the group's device.
    """

    def __init__(self, **settings: Unpack[Settings]) -> None:
        super().__init__()
        self._group = group_of(settings)
        self._settings: Settings = {**settings, "group": self._group}
        self._features: dict[tuple[Any, str], _Feature] = {}

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        if isinstance(tensor, Table):
            self._features[_key(attr)] = _Feature(tensor, tensor.shape[1:])
            return True
        feature = self._features.get(_key(attr))
        with self._group._preparing():
            values = tensor if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
            ids = None if attr.index is None else _ids(attr.index, len(feature.table) if feature else 2**30)
            row = tuple(values.shape[1 if ids is None else ids.dim() :])
            flat = (math.prod(row),) if row else ()
            values = values.reshape(len(values) if ids is None else ids.numel(), *flat)
        if ids is None:
            self._features[_key(attr)] = _Feature(Table.from_array(values, **self._settings), row)
            return True
        if feature is None:
            rows = self._group._native.max(max(0, int(ids.max()) + 1) if ids.numel() else 0)
            settings: Settings = {"dtype": values.dtype, **self._settings}
            feature = _Feature(Table((rows, *flat), **settings), row)
        feature.table.scatter(ids.reshape(-1), values)
        self._features[_key(attr)] = feature
        return True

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
                for place, ids, part in zip(places, wanted, rows.split(list(map(len, flat))), strict=False):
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
