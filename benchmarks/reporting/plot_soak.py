"""Draws the soak's panels of lines, in matplotlib's own environment: `plot_soak DATA FILE`."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.reporting.plot import INK, STYLE

MOST_NAMED = 5


def plot(data: dict, path: str) -> None:
    figure = Figure(figsize=(9, 1.8 * len(data["panels"])), layout="constrained")
    grid = figure.subplots(len(data["panels"]), sharex=True)
    for axes, (title, lines) in zip(grid, data["panels"].items(), strict=True):
        largest_first = sorted(lines.items(), key=lambda line: -max(line[1]))
        for place, (name, values) in enumerate(largest_first):
            style = {"label": name} if place < MOST_NAMED else {"color": INK, "linewidth": 0.5}
            axes.plot(data["minutes"], values, **style)
        axes.axvspan(*data["snapshot"], color=INK, alpha=0.15, linewidth=0)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(ylim=(0, None), frame_on=False)
        axes.grid(axis="y", color=INK, alpha=0.3)
        if len(lines) > 1:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    grid[-1].set_xlabel("Minutes. The snapshot is held in the shaded part.", color=INK)
    figure.savefig(path, transparent=True, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    with rc_context(STYLE | {"xtick.labelcolor": INK, "xtick.major.size": 0}):
        plot(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
