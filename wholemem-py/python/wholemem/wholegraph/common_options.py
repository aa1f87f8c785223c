"""The command-line flags of WholeGraph's examples."""

from argparse import ArgumentParser
from typing import Any

from .._errors import InvalidInputError


def _add(parser: ArgumentParser, flags: str, default: Any, meaning: str) -> None:
    if default is False:
        parser.add_argument(*flags.split(), action="store_true", default=False, help=meaning)
    else:
        parser.add_argument(*flags.split(), type=type(default), default=default, help=meaning)


def add_training_options(argparser: ArgumentParser) -> None:
    _add(argparser, "-e --epochs", 24, "passes over the training nodes")
    _add(argparser, "-b --batchsize", 1024, "seeds in a batch")
    _add(argparser, "--lr", 0.003, "the learning rate")
    _add(
        argparser,
        "--embedding-memory-type",
        "chunked",
        "continuous, chunked, distributed or hierarchy",
    )
    _add(argparser, "--cache-type", "none", "none, local_device, local_node or all_devices")
    _add(argparser, "--cache-ratio", 0.5, "the share of the rows that is cached")
    _add(argparser, "--use-cpp-ext", False, "compile WholeGraph's extension for torch")
    _add(argparser, "--train-embedding", False, "train the node features too")
    _add(argparser, "--distributed-backend-type", "nccl", "what moves rows between ranks")
    _add(argparser, "--log-level", "info", "trace, debug, info, warn or error")


def add_common_graph_options(argparser: ArgumentParser) -> None:
    _add(argparser, "-r --root-dir", "dataset", "the folder of the graph")
    _add(
        argparser,
        "--use-global-embedding",
        False,
        "spread the features over all nodes, not over each",
    )
    _add(argparser, "--feat-dim", 100, "columns of the features")
    _add(argparser, "--round-robin-size", 0, "rows in each block that is dealt to the ranks, or 0")


def add_common_model_options(argparser: ArgumentParser) -> None:
    _add(argparser, "--hiddensize", 256, "columns of the hidden layers")
    _add(argparser, "-l --layernum", 3, "layers of the model")
    _add(argparser, "-m --model", "sage", "sage, gcn or gat")
    _add(argparser, "-f --framework", "wg", "pyg or wg")
    _add(argparser, "--heads", 4, "attention heads")
    _add(argparser, "-d --dropout", 0.5, "the share of the values that is dropped")


def add_common_sampler_options(argparser: ArgumentParser) -> None:
    _add(argparser, "-n --neighbors", "30,30,30", "the fan-out of each hop in training")
    _add(
        argparser,
        "-s --inferencesample",
        "30",
        "the fan-out in inference, or -1 for every neighbour",
    )


def add_node_classfication_options(argparser: ArgumentParser) -> None:
    _add(argparser, "-c --classnum", 172, "the number of classes")


def add_dataloader_options(argparser: ArgumentParser) -> None:
    _add(argparser, "--pickle-data-path", "", "a pickled dict of the splits' ids and labels")
    _add(argparser, "-w --dataloaderworkers", 0, "the loader's worker processes")


def parse_max_neighbors(num_layer: int, neighbor_str: str) -> list[int]:
    """The fan-out of each layer, from "15,10" or from one number for all."""
    fanouts = [int(each) for each in neighbor_str.split(",")]
    if len(fanouts) not in (1, num_layer):
        raise InvalidInputError(
            f"{neighbor_str!r} has {len(fanouts)} fan-outs, for {num_layer} layers"
        )
    return fanouts * num_layer if len(fanouts) == 1 else fanouts
