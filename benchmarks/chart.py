"""Draws the speed-ups in a file from `run.py --json`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

#: Label, marker and colour.
STYLES = {
    "ours": ("ours", "o", "#c0392b"),
    "ours-compile": ("ours, compile=True", "P", "#e8897f"),
    "keras-jit": ("Keras, jit_compile", "x", "#555555"),
    "scikeras": ("SciKeras", "+", "#555555"),
    "jax": ("Keras on JAX", "v", "#7fb3d5"),
    "jax-steps": ("JAX, 32 steps a call", "^", "#21618c"),
    "skorch": ("skorch's mixin", "d", "#8e44ad"),
    "torch-loop": ("torch loop", "s", "#e0a010"),
    "sklearn": ("scikit-learn", "*", "#229954"),
}


def draw(table):
    figure = Figure((9, 5), dpi=110, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed-up over Keras on torch, later calls")
    for name, (label, marker, color) in STYLES.items():
        points = [
            (rows["keras"]["later"] / rows[name]["later"], place)
            for place, rows in enumerate(table.values())
            if name in rows
        ]
        if points:
            size, layer = (90, 3) if name == "ours" else (45, 2)
            axes.scatter(
                *zip(*points, strict=True), size, color, marker=marker, label=label, zorder=layer
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(table)), table)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25, which="both")
    figure.legend(loc="outside right center", frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    draw(json.loads(args.figures.read_text())).savefig(args.picture)
