"""The tables and the plot of `foveal bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from foveal._audit_report import COLOURS
from foveal._cli.first_call import FirstCall
from foveal._cli.measurement import Measurement
from foveal._cli.output import number, print_table
from foveal._cli.quoted import Speeds

# The name of a device's unit of speed, and how many make one TFLOPS.
_UNITS = {"cuda": ("TFLOPS", 1), "cpu": ("GFLOPS", 1000)}


def _speed(tflops: float | None, device: str) -> float | None:
    return None if tflops is None else tflops * _UNITS[device][1]


def _gain_over_sdpa(result: Measurement, results: Sequence[Measurement]) -> float | None:
    sdpa_times = [
        other.burst_ms
        for other in results
        if other.shape == result.shape and other.contender.startswith("sdpa") and other.burst_ms
    ]
    return min(sdpa_times) / result.burst_ms if sdpa_times and result.burst_ms else None


def print_results(results: Sequence[Measurement], device: str) -> None:
    unit = _UNITS[device][0]
    figures = ["ms", f"Burst\n{unit}", f"Sust.\n{unit}", "x best\nSDPA", "Error\n%", "Memory\n/ q"]
    with_dense = any(result.gain_over_dense for result in results)
    print_table(
        ["Shape", "Call", "Kernel"],
        [*figures, "x\ndense"] if with_dense else figures,
        (
            [
                result.shape,
                result.contender,
                "cannot run" if result.why_not else result.kernel or "",
                number(result.burst_ms, 3 if device == "cuda" else 1),
                number(_speed(result.burst_tflops, device), 0),
                number(_speed(result.sustained_tflops, device), 0),
                number(_gain_over_sdpa(result, results), 2),
                number(result.error_percent, 3),
                number(result.memory_in_q, 2),
                *([number(result.gain_over_dense, 2)] if with_dense else []),
            ]
            for result in results
        ),
    )
    for result in results:
        if result.why_not:
            print(f"{result.contender} cannot run {result.shape}: {result.why_not}")


def print_first_calls(first_calls: Sequence[FirstCall]) -> None:
    print_table(
        ["First call of a process"],
        ["Empty cache, ms", "Cached, ms"],
        (
            [call.kernel, number(call.empty_cache_ms, 1), number(call.cached_ms, 1)]
            for call in first_calls
        ),
    )


def plot(
    results: Sequence[Measurement], quoted: Speeds, device: str, title: str, path: Path
) -> None:
    from matplotlib.figure import Figure

    speeds = {
        (result.contender, result.shape): speed
        for result in results
        if (speed := _speed(result.burst_tflops, device))
    }
    shapes = list(dict.fromkeys(shape for _, shape in speeds))
    hatched = {
        (f"{library}, quoted", shape): speed * _UNITS[device][1]
        for (library, shape), speed in quoted.items()
        if shape in shapes
    }
    speeds = hatched | speeds
    contenders = list(dict.fromkeys(contender for contender, _ in speeds))
    peers = [contender for contender in contenders if contender not in COLOURS]
    greys = {peer: str(0.3 + 0.55 * index / len(peers)) for index, peer in enumerate(peers)}

    longest_name = max(map(len, shapes), default=0)
    inches = max(7, 2 + len(shapes) * max(0.16 * len(contenders), 0.09 * longest_name))
    figure = Figure(figsize=(inches, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    width = 0.85 / max(1, len(contenders))
    for index, contender in enumerate(contenders):
        offset = (index - (len(contenders) - 1) / 2) * width
        ran = [shape for shape in shapes if (contender, shape) in speeds]
        bars = axes.bar(
            [shapes.index(shape) + offset for shape in ran],
            [speeds[contender, shape] for shape in ran],
            width,
            label=contender.replace("$", r"\$"),
            color=(COLOURS | greys)[contender],
            hatch="////" if (contender, ran[0]) in hatched else None,
            edgecolor="white",
            linewidth=0,
        )
        axes.bar_label(bars, fmt="%.0f", fontsize=7, rotation=90, padding=2)
    axes.set_xticks(range(len(shapes)), shapes)
    axes.set_ylabel(f"{_UNITS[device][0]}, whole call, burst")
    axes.set_title(title, fontsize=10, wrap=True)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    if contenders:
        entry_inches = 0.7 + 0.08 * max(map(len, contenders))
        columns = max(1, min(len(contenders), int(inches / entry_inches)))
        figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path)
