"""report.py RESULTS.jsonl CHART: prints and draws the median round of each measurement."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

Series = dict[str, list[dict[str, float]]]

# Okabe and Ito's palette, with a marker each, so that no line is told by its colour alone.
COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#000000", "#e69f00", "#d55e00", "#cc79a7", "#777777"]
MARKERS = "osD^vPX*"


def milliseconds(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f}"


def print_table(series: Series) -> None:
    counts = [point["callers"] for point in next(iter(series.values()))]
    print("| Cycles a second (p50 / p99 ms), by callers |", " | ".join(map(str, counts)), "|")
    print("|---|" + "--:|" * len(counts))
    for name, points in series.items():
        cells = (
            f"{point['cycles_per_second']:,.0f} "
            f"({milliseconds(point['p50_ms'])} / {milliseconds(point['p99_ms'])})"
            for point in points
        )
        print(f"| {name} |", " | ".join(cells), "|")


def draw(series: Series, path: str) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onceward"})
    # Its own white ground keeps it readable on a dark page.
    figure = Figure(figsize=(10, 5.6), layout="constrained", facecolor="white")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, percentile in zip(panels, ("p50", "p99"), strict=True):
        for (name, points), colour, marker in zip(series.items(), COLOURS, MARKERS, strict=False):
            panel.loglog(
                [point["cycles_per_second"] for point in points],
                [point[f"{percentile}_ms"] for point in points],
                "-" if name.startswith("onceward") else "--",
                color=colour,
                marker=marker,
                label=name,
            )
        panel.set(title=f"{percentile} cycle time", xlabel="Cycles a second")
        panel.grid(color="#dddddd")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("Milliseconds")
    counts = ", ".join(str(point["callers"]) for point in next(iter(series.values())))
    figure.suptitle(f"Each line joins {counts} callers. Lower and further right is better.")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, frameon=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main(results: str, chart: str) -> None:
    rounds = defaultdict(list)
    for line in Path(results).read_text().splitlines():
        point = json.loads(line)
        rounds[point["system"], point["callers"]].append(point)
    series: Series = defaultdict(list)
    for (name, _), points in rounds.items():
        points.sort(key=lambda point: point["cycles_per_second"])
        series[name].append(points[len(points) // 2])
    print_table(series)
    draw(series, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
