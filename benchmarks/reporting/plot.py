"""Draws panels of bars, in matplotlib's own environment: `plot JSON FILE`."""

import json
import sys

from matplotlib import rc_context
from matplotlib.figure import Figure

# Mid-tones on a transparent ground, to be legible on light and dark pages.
INK, OURS, THEIRS = "#7a828c", "#2f81f7", "#8c959f"
STYLE = {
    "font.size": 11,
    "text.color": INK,
    "ytick.labelcolor": INK,
    "ytick.major.size": 0,
    "svg.hashsalt": "queued",  # the same figures give the same file
}


def plot(panels: dict[str, dict[str, float]], path: str) -> None:
    heights = [len(bars) for bars in panels.values()]
    figure = Figure(figsize=(9, 0.33 * sum(heights) + 0.55 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, bars) in zip(grid.flat, panels.items(), strict=True):
        colours = [OURS] + [THEIRS] * (len(bars) - 1)
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, fmt="{:,.0f}", padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xmargin=0.12, frame_on=False)
        axes.invert_yaxis()
    figure.savefig(path, transparent=True, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    with rc_context(STYLE):
        plot(json.loads(sys.argv[1]), sys.argv[2])
