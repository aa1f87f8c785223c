"""Loaders and stores for PyTorch Geometric."""

from ._feature_store import FeatureStore
from ._graph_store import GraphStore
from ._link_loader import LinkNeighborLoader
from ._node_loader import NeighborLoader
from ._sage import GraphSAGE

__all__ = ["FeatureStore", "GraphSAGE", "GraphStore", "LinkNeighborLoader", "NeighborLoader"]
