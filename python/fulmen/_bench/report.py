"""A run as a table, as JSON and as a plot."""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fulmen._bench.results import Cell, Row


class Table:
    """Formats rows one at a time, so that a run that is cut short still shows what it found."""

    def __init__(self) -> None:
        self._title: str | None = None
        self._notes: dict[str, int] = {}
        self._mask_costs: list[str] = []
        self._leads: dict[str, dict[str, float]] = {}

    def lines(self, row: Row) -> Iterator[str]:
        if row.table != self._title:
            self._title = row.table
            yield f"\n{row.table}, {row.unit}"
            yield _line("workload", "type", "", [*row.cells, "vs best"])
        lead = "-" if row.lead is None else f"{row.lead:.2f}x"
        figures = [self._figure(name, cell, row.unit) for name, cell in row.cells.items()]
        yield _line(row.workload, row.dtype, row.measure, [*figures, lead])

        if row.lead is not None and row.unit != "TB/s":  # That repeats the row before it.
            name = f"{row.workload} {row.dtype} {row.measure}"
            self._leads.setdefault(row.table, {})[name] = row.lead
        costs = {name: cell.mask_seconds for name, cell in row.cells.items()}
        if listed := [f"{name} {cost * 1e3:.3f}" for name, cost in costs.items() if cost]:
            self._mask_costs.append(f"{row.workload:<17}{row.dtype:<6}{', '.join(listed)}")

    def footer(self) -> Iterator[str]:
        for title, leads in self._leads.items():
            if len(leads) > 2:
                yield f"\n{title}, against the best peer in {len(leads)} rows"
                yield _summary(leads)
        if self._mask_costs:
            yield "\nBuilding the mask and its tile map, outside the timing, ms"
            yield from self._mask_costs
        if self._notes:
            yield ""
            yield from (f"[{number}] {note}" for note, number in self._notes.items())

    def _figure(self, name: str, cell: Cell, unit: str) -> str:
        if cell.value is not None:
            return f"{cell.value:.{2 if unit == 'TB/s' else 1}f}"
        number = self._notes.setdefault(f"{name}: {cell.reason}", len(self._notes) + 1)
        return f"{'WRONG' if cell.wrong else '-'} [{number}]"


def _summary(leads: Mapping[str, float]) -> str:
    mean, median = statistics.geometric_mean(leads.values()), statistics.median(leads.values())
    least, name = min((lead, name) for name, lead in leads.items())
    behind = sum(lead < 1 for lead in leads.values())
    return (
        f"geometric mean {mean:.2f}x, median {median:.2f}x, least {least:.2f}x ({name}), "
        f"behind in {behind}"
    )


def _line(workload: str, dtype: str, measure: str, figures: Sequence[str]) -> str:
    return f"{workload:<17}{dtype:<6}{measure:<10}" + "".join(f"{x:>12}" for x in figures)


def write_json(path: Path, machine: Mapping[str, str], rows: Sequence[Row]) -> None:
    listed = [{**dataclasses.asdict(row), "lead": row.lead} for row in rows]
    path.write_text(json.dumps({"machine": machine, "rows": listed}, indent=1) + "\n")


def write_plot(path: Path, machine: Mapping[str, str], rows: Sequence[Row]) -> None:
    """One panel of bars for each table and measure."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(f"{row.table}: {row.measure}", []).append(row)
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    colours = dict(zip(names, (f"C{index}" for index in itertools.count()), strict=False))

    longest = max(map(len, panels.values()))
    figure = Figure((max(7, 0.6 * longest + 2), 3.4 * len(panels)), layout="constrained")
    figure.suptitle(machine["device"])
    for index, (title, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(len(panels), 1, index + 1, title=title, ylabel=panel[0].unit)
        width = 0.8 / len(panel[0].cells)
        for slot, name in enumerate(panel[0].cells):
            places = [x - 0.4 + (slot + 0.5) * width for x in range(len(panel))]
            heights = [row.cells[name].value or 0 for row in panel]
            axes.bar(places, heights, width, color=colours[name])
        labels = [f"{row.workload} {row.dtype}" for row in panel]
        axes.set_xticks(range(len(panel)), labels, rotation=35, ha="right")
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=120)
