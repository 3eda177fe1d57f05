"""Time pyig against the matrix-product baseline and the packaged peers, as a table, JSON and a chart."""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import warnings
from pathlib import Path

import threadpoolctl
import torch
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning

from bench import estimators, kernels
from bench.timing import Result, Time, limits
from pyig import ops

_FUNCTIONS = [kernels.mixture_stats, kernels.iteration, kernels.chains, kernels.gradient, kernels.shapes]
_FUNCTIONS += [kernels.threads, estimators.calls, estimators.small_fits, estimators.streams, estimators.memory]
_FUNCTIONS += [estimators.fit, estimators.large_fit]
SECTIONS = {function.__name__: function for function in _FUNCTIONS}
HEADING = "| case | ratio | pyig | rivals | of peak arithmetic, memory | note |\n" + "|---" * 6 + "|"
AVX2 = {
    "PYIG_CPU": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def restart_with_fair_libraries(avx2: bool) -> None:
    """Libraries read these when they load. A setting left in the shell could hold the baseline back."""
    wanted = {k: v for k, v in os.environ.items() if k not in (*AVX2, "OPENBLAS_L2_SIZE")} | (AVX2 if avx2 else {})
    if wanted != dict(os.environ):
        os.execve(sys.executable, [sys.executable, "-m", "bench", *sys.argv[1:]], wanted)


def show(time: Time) -> str:
    digits = 2 if time.seconds < 0.01 else 0
    return f"{1e3 * time.seconds:,.{digits}f} ms ±{time.spread:.0%}, {time.peak_bytes / 1e6:.0f} MB"


def line(result: Result, flops: float, bandwidth: float) -> str:
    """A row of the table. The share of arithmetic counts the baseline's operations, so skipping them can pass 100%."""
    ours = result.times["pyig"]
    rivals = "; ".join(f"{name} {show(time)}" for name, time in result.times.items() if name != "pyig")
    shares = f"{result.flops / ours.seconds / flops:.0%}, {result.input_bytes / ours.seconds / bandwidth:.0%}"
    cells = [result.case, f"{result.ratio:.1f}×", show(ours), rivals, shares if result.flops else "", result.note]
    return f"| {' | '.join(cells)} |"


def chart(sections: dict[str, list[Result]], path: Path) -> None:
    heights = [len(results) + 2 for results in sections.values()]
    figure = Figure(figsize=(9, 0.24 * sum(heights) + 0.6), layout="constrained")
    axes = figure.subplots(len(sections), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for ax, (name, results) in zip(axes, sections.items(), strict=True):
        ax.barh([r.case for r in results], [r.ratio - 1 for r in results], left=1, log=True)
        for row, r in enumerate(results):
            ax.text(1.05 * max(r.ratio, 1), row, f"{r.ratio:.1f}× {r.rival}", va="center", fontsize=7)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(title=name, xlim=(0.2, 1000), ylim=(len(results) - 0.4, -0.6))
        ax.tick_params(labelsize=7)
    axes[-1].set_xlabel("the fastest rival's time over pyig's")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--data", type=Path, help="a folder with photos/ and mnist.npz; without it, rows are drawn")
    parser.add_argument("--avx2", action="store_true", help="hold pyig and its rivals to AVX2")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="where OUT.json and OUT.png go")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}")
    restart_with_fair_libraries(arguments.avx2)
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    threadpoolctl.threadpool_limits(torch.get_num_threads())
    flops, bandwidth = limits()
    machine = {
        "kernels": "avx2" if arguments.avx2 else ops.backends()[0],
        "threads": torch.get_num_threads(),
        "BLAS": sorted({pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}),
        "GFLOP/s": round(flops / 1e9),
        "GB/s": round(bandwidth / 1e9),
    }
    print(machine)
    done: dict[str, list[Result]] = {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections or SECTIONS:
        print(f"\n{name}: {SECTIONS[name].__doc__}.\n\n{HEADING}")
        for result in SECTIONS[name](arguments.data):
            done.setdefault(name, []).append(result)
            print(line(result, flops, bandwidth), flush=True)
        print(f"| geometric mean | {statistics.geometric_mean(r.ratio for r in done[name]):.1f}× | | | | |")
        text = json.dumps({"machine": machine, **done}, default=dataclasses.asdict, indent=1)
        arguments.out.with_suffix(".json").write_text(text)
    done.pop("memory", None)  # it has no rival
    if done:
        chart(done, arguments.out.with_suffix(".png"))


main()
