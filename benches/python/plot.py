"""Draws the device grid from the lines that `scripts/bench-gpu.sh` has printed."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt


class Bar(NamedTuple):
    key: str
    label: str
    colour: str


BARS = [
    Bar("wholemem", "wholemem", "#1f6fb2"),
    Bar("wholegraph", "WholeGraph Continuous", "#e08a1e"),
    Bar("index_select", "torch.index_select", "#9a9a9a"),
]
BAR_WIDTH = 0.27

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("picture", type=Path)
args = parser.parse_args()
lines = map(json.loads, args.results.read_text().splitlines())
cases = [case for case in lines if case.get("suite") == "device"]
figure, panels = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
for panel, workload in zip(panels, ("uniform", "zipf"), strict=True):
    shown = [case for case in cases if case["ids"] == workload]
    for number, bar in enumerate(BARS):
        positions = [i + BAR_WIDTH * (number - 1) for i in range(len(shown))]
        heights = [case[bar.key] for case in shown]
        panel.bar(positions, heights, BAR_WIDTH, label=bar.label, color=bar.colour)
    panel.set_xticks(range(len(shown)), [case["dim"] for case in shown])
    panel.set(title=f"{workload} ids", xlabel="float32 columns")
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("GB/s gathered")
handles, labels = panels[0].get_legend_handles_labels()
figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
figure.savefig(args.picture, dpi=110)
