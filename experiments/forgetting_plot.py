"""Plots the facts that each system of `lgcd-forgetting.yaml` recalls, against its Indonesian loss."""

from pathlib import Path
from typing import Any

import matplotlib
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from counterpoint.datasets.output import read_versioned
from counterpoint.evaluation.results import FORMAT_VERSION

BASELINE = "fine-tune"
MERGES = {"slerp": "#555555", "ties": "#aaaaaa"}
# Each LGCD system that does not sharpen, with its marker and colour.
METHODS = {
    "adapter added": ("v", "#7b4fa3"),
    "rank 32": ("o", "#1f5fa8"),
    "calibrated": ("s", "#1f5fa8"),
    "full rank": ("D", "#1f5fa8"),
    "calibrated mix": ("s", "#c2510a"),
    "mix": ("D", "#c2510a"),
    "mix 0.75": ("^", "#c2510a"),
}

Point = tuple[dict[str, float], dict[str, float]]
"""A system's estimates of its loss, less the fine-tune's, and of its recall."""


def plot(results: Path, output: Path) -> None:
    """Draw the plot from the experiment's results.json, as the image file OUTPUT."""
    points = _points(read_versioned(results, FORMAT_VERSION)["results"])
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for method, colour in MERGES.items():
        names = [BASELINE, *(name for name in points if name.startswith(method))]
        names += ["base"] if method == "slerp" else []
        losses = [points[name][0]["value"] for name in names]
        recalls = [100 * points[name][1]["value"] for name in names]
        axes.plot(losses, recalls, ".-", color=colour, label=f"{method.upper()} merges")
    for name in points:
        if name in METHODS:
            _mark(axes, points[name], *METHODS[name], name)
        elif name in (BASELINE, "base") or name.startswith("slerp"):
            loss, recall = points[name]
            place = loss["value"], 100 * recall["value"]
            axes.annotate(name.removeprefix("slerp "), place, (5, -9), textcoords="offset points", size=8)
    axes.set(xlabel="Indonesian loss less the fine-tune's, in bits per byte", ylabel="Facts recalled, %")
    axes.set_title("Up and to the left is better. Bars are 95% intervals.", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "counterpoint"}):
        figure.savefig(output, metadata={"Date": None})


def _points(entries: list[dict[str, Any]]) -> dict[str, Point]:
    recalls = {entry["system"]: entry["intervals"]["match"] for entry in entries if entry["task"] == "qa"}
    return {
        entry["system"]: (entry["differences"].get("bits_per_byte", {"value": 0}), recalls[entry["system"]])
        for entry in entries
        if entry["task"] == "likelihood"
    }


def _mark(axes: Axes, point: Point, marker: str, colour: str, name: str) -> None:
    loss, recall = point
    axes.hlines(100 * recall["value"], loss["low"], loss["high"], color=colour, alpha=0.35)
    axes.vlines(loss["value"], 100 * recall["low"], 100 * recall["high"], color=colour, alpha=0.35)
    axes.plot(loss["value"], 100 * recall["value"], marker, color=colour, label=name)


if __name__ == "__main__":
    typer.run(plot)
