"""Races between implementations: interleaved, on the same threads, with every per-call cost counted."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

Call = Callable[[], object]
_PAUSE = 0.08  # lets the last contender's idle threads stop spinning


@dataclass
class Time:
    seconds: float  # the median
    spread: float = 0.0  # half the range of the rounds, over the median
    peak_bytes: int = 0  # memory beyond what was held before the call


@dataclass
class Result:
    """One race. `times` has "pyig" first."""

    case: str
    times: dict[str, Time]
    note: str = ""
    flops: float = 0.0  # of the matrix products that the baseline needs
    input_bytes: int = 0
    rival: str = field(init=False)
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.rival = min((name for name in self.times if name != "pyig"), key=lambda name: self.times[name].seconds)
        self.ratio = self.times[self.rival].seconds / self.times["pyig"].seconds


def once(call: Call) -> float:
    begin = time.perf_counter()
    call()
    return time.perf_counter() - begin


def measured(call: Call) -> Time:
    """One call's time and, on Linux, its peak memory."""
    status = Path("/proc/self/status")
    if not status.exists():
        return Time(once(call))

    def read(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", status.read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, seconds = read("VmRSS"), once(call)
    return Time(seconds, 0.0, max(0, read("VmHWM") - before))


def fastest(variants: Mapping[str, Call]) -> tuple[str, Call]:
    """The best of one baseline's libraries and chunk sizes."""

    def trial(name: str) -> float:
        time.sleep(_PAUSE)
        first = once(variants[name])
        return first if first > 0.25 else min(once(variants[name]) for _ in range(2))

    name = min(variants, key=trial)
    return name, variants[name]


def race(calls: Mapping[str, Call], rounds: int = 5) -> dict[str, Time]:
    first = {name: measured(call) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_PAUSE)
            repeats = int(np.clip(0.05 / first[name].seconds, 1, 200))
            runs = [once(call) for _ in range(repeats + (first[name].seconds < 0.1))]  # a short call is warmed first
            samples[name].append(statistics.median(runs[-repeats:]))
    medians = {name: statistics.median(runs) for name, runs in samples.items()}
    return {
        name: Time(medians[name], (max(runs) - min(runs)) / 2 / medians[name], first[name].peak_bytes)
        for name, runs in samples.items()
    }


def limits() -> tuple[float, float]:
    """The machine's float32 matrix-product rate in FLOP/s, and how many bytes a second it reads from memory."""
    square, large = np.random.default_rng(0).random((2048, 2048), np.float32), torch.rand(2**27)
    tensor = torch.from_numpy(square)
    times = race({"numpy": lambda: square @ square, "torch": lambda: tensor @ tensor, "read": large.sum}, rounds=3)
    return 2 * 2048**3 / min(times["numpy"].seconds, times["torch"].seconds), large.nbytes / times["read"].seconds
