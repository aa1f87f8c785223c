"""Batches of seed nodes with their labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class NodeClassificationDataset(Dataset[Any]):
    """Pairs of a node and its label."""

    def __init__(self, raw_dataset: Sequence[Any]) -> None:
        self.dataset = raw_dataset

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __len__(self) -> int:
        return len(self.dataset)


def create_node_classification_datasets(
    data_and_label: Mapping[str, Any],
) -> tuple[NodeClassificationDataset, ...]:
    """The training, validation and test sets, from "train_idx", "train_label" and so on."""

    def split(name: str) -> NodeClassificationDataset:
        labels = data_and_label[f"{name}_label"].astype(np.int64)
        return NodeClassificationDataset(
            list(zip(data_and_label[f"{name}_idx"], labels, strict=True))
        )

    return split("train"), split("valid"), split("test")


def get_train_dataloader(
    train_dataset: Any,
    batch_size: int,
    *,
    replica_id: int = 0,
    num_replicas: int = 1,
    num_workers: int = 0,
) -> DataLoader[Any]:
    """Shuffled batches of one replica's share. All shares are equally long."""
    share: Any = DistributedSampler(train_dataset, num_replicas, replica_id, drop_last=True)
    return DataLoader(
        train_dataset,
        batch_size,
        sampler=share,
        num_workers=num_workers,
        pin_memory=torch.cuda.is_available(),
        persistent_workers=num_workers > 0,
    )


def get_valid_test_dataloader(
    valid_test_dataset: Any, batch_size: int, *, num_workers: int = 0
) -> DataLoader[Any]:
    """Batches of the whole set, in order."""
    everything: Any = DistributedSampler(valid_test_dataset, 1, 0, shuffle=False)
    return DataLoader(
        valid_test_dataset,
        batch_size,
        sampler=everything,
        num_workers=num_workers,
        pin_memory=torch.cuda.is_available(),
    )
