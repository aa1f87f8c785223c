"""Trainable embeddings for torch, and their sparse optimizers."""

from ._collection import EmbeddingCollection
from ._embedding import Embedding
from ._embedding_bag import EmbeddingBag
from ._job import load, save
from ._methods import SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad
from ._optim import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Optimizer",
    "RMSprop",
    "RowwiseAdagrad",
    "load",
    "save",
]
