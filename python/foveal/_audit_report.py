"""What an audit found: as a table, a plot and a plan."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from foveal._errors import InvalidArgumentError
from foveal._options import PRECISIONS, Precision
from foveal._plan import PrecisionPlan

COLOURS = {"exact": "#2a78b5", "balanced": "#2f9e6b", "fast": "#e4761b"}


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Of one layer at one precision."""

    error_percent: float
    """Of its worst call. A result that is not finite counts as infinitely wrong."""
    milliseconds: float
    """Of all measured calls, with the kernels that the planner chooses."""
    kernel: str
    """The one that had that error."""


class Audit:
    """What `foveal.audit` yields. Print it for a table."""

    def __init__(self) -> None:
        self._layers: dict[str, dict[Precision, Measurement]] = {}

    @property
    def layers(self) -> Mapping[str, Mapping[Precision, Measurement]]:
        """In the order of their first calls."""
        return self._layers

    def plan(self, max_error: float) -> PrecisionPlan:
        """For each layer, the fastest precision whose error is at most `max_error` percent.

        A layer in which none is, or that did not run, is "exact".
        """
        if (
            isinstance(max_error, bool)
            or not isinstance(max_error, (int, float))
            or not max_error >= 0
        ):
            raise InvalidArgumentError(f"plan: max_error is {max_error!r}. Pass a percentage.")

        def fastest(found: Mapping[Precision, Measurement]) -> Precision:
            allowed = [x for x in PRECISIONS if x == "exact" or found[x].error_percent <= max_error]
            return min(allowed, key=lambda precision: found[precision].milliseconds)

        return PrecisionPlan({name: fastest(found) for name, found in self._layers.items()})

    def plot(self, path: str | os.PathLike[str], max_error: float | None = None) -> None:
        """Each layer's errors and times. It needs matplotlib."""
        from matplotlib.figure import Figure

        count = len(self._layers)
        figure = Figure(figsize=(11, 1.6 + 0.2 * count), dpi=min(150, 1e5 / (count + 8)))
        figure.set_layout_engine("constrained")
        errors, times = figure.subplots(1, 2, sharey=True)
        for precision, marker in zip(PRECISIONS, "os^", strict=True):
            found = [layer[precision] for layer in self._layers.values()]
            style = {"color": COLOURS[precision], "marker": marker, "linestyle": ""}
            errors.plot([x.error_percent for x in found], range(count), label=precision, **style)
            times.plot([x.milliseconds for x in found], range(count), **style)
            for row in (i for i, x in enumerate(found) if x.error_percent == float("inf")):
                errors.text(
                    1, row, "not finite", ha="right", transform=errors.get_yaxis_transform()
                )
        if max_error is not None:
            errors.axvline(max_error, color="0.3", linestyle="--", label="limit")
        errors.set_yticks(range(count), list(self._layers), fontsize=8)
        errors.set_ylim(count - 0.5, -0.5)
        for axes, label in ((errors, "Error against float64, %"), (times, "Time, ms")):
            axes.set_xlabel(label)
            axes.set_xlim(left=0)
            axes.grid(color="0.92")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(os.fspath(path))

    def __str__(self) -> str:
        return self._table(None)

    def _table(self, plan: PrecisionPlan | None) -> str:
        width = max([len("Layer"), *map(len, self._layers)])

        def line(name: str, cells: list[str], last: str = "") -> str:
            return f"{name:{width}}{''.join(f'{x:>10}' for x in cells)}  {last}".rstrip()

        def total(precision: Precision) -> float:
            return sum(found[precision].milliseconds for found in self._layers.values())

        lines = [
            line("", ["Error %", "", "", "ms"]),
            line("Layer", [*PRECISIONS, *PRECISIONS], "Plan" if plan else ""),
        ]
        for name, found in self._layers.items():
            cells = [f"{found[x].error_percent:.2f}" for x in PRECISIONS]
            cells += [f"{found[x].milliseconds:.3f}" for x in PRECISIONS]
            lines.append(line(name, cells, plan.layers[name] if plan else ""))
        planned = ""
        if plan:
            planned = (
                f"{sum(x[plan.layers[name]].milliseconds for name, x in self._layers.items()):.3f}"
            )
        lines.append(line("All", ["", "", "", *(f"{total(x):.3f}" for x in PRECISIONS)], planned))
        return "\n".join(lines)

    def _add(self, layer: str, call: Mapping[Precision, Measurement]) -> None:
        found = self._layers.setdefault(layer, {})
        for precision, new in call.items():
            old = found.get(precision, Measurement(-1, 0, ""))
            worst = max(old, new, key=lambda x: x.error_percent)
            total = old.milliseconds + new.milliseconds
            found[precision] = dataclasses.replace(worst, milliseconds=total)
