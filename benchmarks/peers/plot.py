"""Draws the README's plot."""

from collections.abc import Mapping

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.peers.interleaved_timing import Timing

_COLORS = "#0b6bcb", "#e08a1e", "#8a8f98", "#b9bdc4", "#d9dce0"


def draw_timings(panels: Mapping[str, Mapping[str, Timing]], path: str) -> None:
    """Writes a bar chart of each of `panels` to `path`, each with its own linear scale."""
    figure = Figure((8, 0.3 * sum(len(times) + 1.6 for times in panels.values())), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=list(map(len, panels.values())))
    for (title, times), axes in zip(panels.items(), grid[:, 0], strict=True):
        medians = [time.median for time in times.values()]
        bars = axes.barh(list(times), medians, color=[_COLORS[0], *_COLORS[1 + ("ONNX Runtime" not in times) :]])
        axes.bar_label(bars, [f"{median:.3g} ms" for median in medians], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.15 * max(medians)), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gsat-jax"}):
        figure.savefig(path, metadata={"Date": None})
