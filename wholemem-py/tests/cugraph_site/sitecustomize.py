"""For every process of cugraph-pyg's own tests.

It installs wholemem as pylibwholegraph, and stand-ins for cuGraph.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import numpy as np

import wholemem.wholegraph

NODES = 34


class Graph:
    def __init__(self, handle, properties, sources, targets, **others):
        self.sources = sources.get()
        self.targets = targets.get()


class Karate:
    """Takes the place of cuGraph's data set: a ring with chords."""

    def get_edgelist(self):
        sources = np.repeat(np.arange(NODES), 3)
        return {"src": sources, "dst": (sources + np.tile([1, 2, 9], NODES)) % NODES}

    def number_of_nodes(self):
        return NODES


def neighbor_sample(input_graph, start_vertex_list, **others):
    """Two tests sample two hops from all nodes at once, with a fan-out above every degree."""
    assert start_vertex_list.tolist() == list(range(NODES))
    order = np.argsort(input_graph.sources, kind="stable")
    return {
        "major_offsets": np.searchsorted(input_graph.sources[order], np.arange(NODES + 1)),
        "minors": input_graph.targets[order],
        "edge_id": order,
        "label_hop_offsets": np.array([0, NODES, NODES]),
        "renumber_map": np.arange(NODES),
        "renumber_map_offsets": np.array([0, NODES]),
    }


def module(name, **members):
    sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(sys.modules[name]).update(members)


def nothing(*args, **kwargs):
    return None


wholemem.wholegraph.install()
module(
    "pylibcugraph",
    SGGraph=Graph,
    MGGraph=type("MGGraph", (), {}),
    ResourceHandle=nothing,
    GraphProperties=nothing,
    neighbor_sample=neighbor_sample,
)
comms = ("init", "shutdown", "create_unique_id", "get_raft_handle")
module("pylibcugraph.comms", **{f"cugraph_comms_{name}": nothing for name in comms})
module("cugraph")
module("cugraph.datasets", karate=Karate())
module("cudf", Series=type("Series", (), {}))
