"""Time and memory of a call."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

import torch

Run = Callable[[], object]

_REST_SECONDS = 0.15
_WARM_UP_MS = 10
_REPEAT_MS = 60
_ESTIMATE_CALLS = 5
_FLUSH_BYTES = 256 * 2**20
_SUSTAINED_MS = 1000
# A CPU's calls are longer and noisier than a GPU's.
_MIN_CPU_REPEATS = 5


def _events(count: int) -> list[torch.cuda.Event]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wall_ms(run: Run, device: str, calls: int = 1) -> float:
    """The mean of calls made back to back, from an idle device to an idle device."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronize(device)
    return 1000 * (time.perf_counter() - start) / calls


def host_us(run: Run, device: str, calls: int) -> float:
    """The same, but without waiting for a GPU to finish."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return 1e6 * (time.perf_counter() - start) / calls


def _gpu_mean_ms(run: Run, calls: int) -> float:
    start, end = _events(2)
    start.record()
    for _ in range(calls):
        run()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / calls


def burst_ms(run: Run, device: str) -> float:
    """The median of a short series on a rested device, a GPU's L2 flushed before each call.

    On a GPU this is the method of Triton's do_bench, by which papers report.
    """
    time.sleep(_REST_SECONDS)
    if device == "cpu":
        repeats = max(_MIN_CPU_REPEATS, int(_REPEAT_MS / wall_ms(run, device)))
        return statistics.median(wall_ms(run, device) for _ in range(repeats))

    run()
    torch.cuda.synchronize()
    ballast = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    estimate_ms = _gpu_mean_ms(lambda: (ballast.zero_(), run()), _ESTIMATE_CALLS)
    pairs = [_events(2) for _ in range(max(1, int(_REPEAT_MS / estimate_ms)))]
    for _ in range(max(1, int(_WARM_UP_MS / estimate_ms))):
        run()
    for start, end in pairs:
        ballast.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in pairs)


def sustained_ms(run: Run, device: str) -> float:
    """The mean over the second half of a back-to-back series: a long job at the power limit."""
    run()
    calls = max(3, int(_SUSTAINED_MS / 2 / wall_ms(run, device)))
    for _ in range(calls):
        run()
    return _gpu_mean_ms(run, calls) if device == "cuda" else wall_ms(run, device, calls)


def peak_extra_bytes(run: Run, device: str) -> int:
    """The most that the call holds at once from PyTorch's allocator, its result included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before

    # The CPU allocator keeps no statistics, but reports each change to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak
