"""Trainable embeddings for torch, and their sparse optimizers."""

from ._embedding import Embedding
from ._optim import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Embedding", "Optimizer", "RMSprop"]
