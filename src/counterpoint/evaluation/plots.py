"""The report's plots, as SVG images that the page can hold."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from counterpoint.evaluation.measures.diagnostics import by_step
from counterpoint.evaluation.results import Results
from counterpoint.evaluation.runs import SystemRun
from counterpoint.evaluation.tables import AVERAGE, label

COLOURS = {"better": "#0a7040", "worse": "#b3261e", "higher": "#1f5fa8", "lower": "#1f5fa8"}
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "svg.hashsalt": "counterpoint",
}
MAX_LABEL = 60


@dataclass(frozen=True)
class Plot:
    """One plot. `source` is a data URL, for an `<img>`."""

    title: str
    source: str


def draw_all(runs: Sequence[SystemRun], results: Results) -> list[Plot]:
    """Draw the differences from the baseline, the contrast's weight by step, and how often gates open."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return [*_differences(results), *_weights(runs), *_gates(runs)]


def _differences(results: Results) -> Iterator[Plot]:
    for name, measure in results["measures"].items():
        entries = [
            entry for entry in results["results"] + results["averages"] if name in entry["differences"]
        ]
        if measure["diagnostic"] or not entries:
            continue
        figure, axes = _figure(0.9 + 0.3 * len(entries))
        scale = 100 if measure["fraction"] else 1
        for place, entry in enumerate(entries):
            difference = entry["differences"][name]
            colour = COLOURS.get(difference["verdict"], "#666666")
            axes.plot(difference["value"] * scale, place, "o", color=colour)
            if difference["low"] is not None:
                low, high = difference["low"] * scale, difference["high"] * scale
                axes.hlines(place, low, high, color=colour, linewidth=2)
        axes.axvline(0, color="black", linewidth=0.8)
        names = [_name(entry.get("dataset", AVERAGE), entry["system"]) for entry in entries]
        axes.set_yticks(range(len(entries)), names)
        axes.set_ylim(len(entries) - 0.4, -0.6)
        yield _plot(f"Difference from {results['baseline']} in {label(measure)}, with 95% intervals", figure)


def _weights(runs: Sequence[SystemRun]) -> Iterator[Plot]:
    for dataset in dict.fromkeys(run.dataset for run in runs):
        figure, axes = _figure(3)
        for run in runs:
            means = by_step(run, "weight") if run.dataset is dataset else {}
            if means:
                bands = [(mean.value, mean.low, mean.high) for mean in means.values()]
                values, lows, highs = np.array(bands, float).T
                axes.plot(list(means), values, ".-", label=_name(run.system.name))
                axes.fill_between(list(means), lows, highs, alpha=0.15)
        if axes.lines:
            axes.set(xlabel="step", ylabel="mean weight")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.legend(frameon=False)
            yield _plot(f"The weight by step on {dataset.name}, with 95% intervals", figure)


def _gates(runs: Sequence[SystemRun]) -> Iterator[Plot]:
    figure, axes = _figure(3)
    for run in runs:
        predictions = [prediction for _, _, prediction in run.answers()]
        gated = [entry["confidences"] for entry in predictions if entry.get("gate_rate") is not None]
        if gated:
            counts = np.sum(gated, axis=0)
            shares = np.append(0, counts.cumsum() / counts.sum()) * 100
            axes.plot(np.linspace(0, 1, len(shares)), shares, label=_name(run.dataset.name, run.system.name))
    if axes.lines:
        axes.set(xlabel="threshold", ylabel="tokens with the gate open, %")
        axes.legend(frameon=False)
        yield _plot("How often the gate would open on these same tokens, by threshold", figure)


def _name(*parts: str) -> str:
    name = ", ".join(parts).lstrip("_")  # a legend hides names that start so
    return name if len(name) <= MAX_LABEL else f"{name[: MAX_LABEL // 2]}\u2026{name[-MAX_LABEL // 2 :]}"


def _figure(height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _plot(title: str, figure: Figure) -> Plot:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return Plot(title, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}")
