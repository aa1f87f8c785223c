"""Draws the device grid from the lines that `scripts/bench-gpu.sh` has printed."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "wholemem": ("wholemem", "#1f6fb2"),
    "wholegraph": ("WholeGraph Continuous", "#e08a1e"),
    "index_select": ("torch.index_select", "#9a9a9a"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("picture", type=Path)
args = parser.parse_args()
lines = map(json.loads, args.results.read_text().splitlines())
cases = [case for case in lines if case.get("suite") == "device"]
figure, panels = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
for panel, workload in zip(panels, ("uniform", "zipf"), strict=True):
    shown = [case for case in cases if case["ids"] == workload]
    for place, (key, (label, colour)) in enumerate(BARS.items()):
        places = [i + 0.27 * (place - 1) for i in range(len(shown))]
        panel.bar(places, [case[key] for case in shown], 0.27, label=label, color=colour)
    panel.set_xticks(range(len(shown)), [case["dim"] for case in shown])
    panel.set(title=f"{workload} ids", xlabel="float32 columns")
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("GB/s gathered")
figure.legend(
    *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
)
figure.savefig(args.picture, dpi=110)
