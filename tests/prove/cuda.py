"""The CUDA kernels, without a GPU."""

import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from tests.prove.trees import ROOT, SANITIZERS, WORK, Tree, caught, passes, run, sanitizer_variables

TESTS = ["tests/cuda", "tests/ops"]
TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.*"
STRICT = "--Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"


def nvcc() -> dict[str, str]:
    """The variables that lead CMake to a compiler: the one on PATH, or else NVIDIA's wheels."""
    if shutil.which("nvcc"):
        return {}
    home = WORK / "toolkit/nvidia/cu13"
    if not (home / "lib64").exists():
        passes(run([sys.executable, "-m", "pip", "install", "--upgrade", "--target", WORK / "toolkit", TOOLKIT]))
        (home / "lib64").symlink_to("lib")  # where nvcc looks
    return {"CUDACXX": str(home / "bin/nvcc")}


@cache
def compiled() -> Tree:
    return Tree("nvcc", "_cuda", f"CMAKE_CUDA_FLAGS={STRICT}", PYIG_CUDA="90", **nvcc())


@cache
def emulated() -> Tree:
    return Tree("emulated", "_emulated", "PYIG_EMULATED=ON")


@cache
def sanitized() -> Tree:
    return Tree("sanitized", "_emulated", "PYIG_EMULATED=ON", SANITIZERS)


def emulate(tree: Tree, order: str, *tests: str, **variables: str) -> subprocess.CompletedProcess[str]:
    return tree.pytest("--backend=emulated", *tests, PYIG_EMULATED_ORDER=order, **variables)


def under_sanitizers(*tests: str) -> subprocess.CompletedProcess[str]:
    return emulate(sanitized(), "shuffled", *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1", **sanitizer_variables())


def check_compile() -> None:
    """nvcc builds the CUDA kernels for sm_90 with no warning and no spill, and they load without a driver"""
    print(" ", passes(compiled().pytest("tests/cuda/test_host.py")))


def check_orders() -> None:
    """their emulation passes the tests with threads scheduled forward, and backward"""
    tree, orders = emulated(), ("forward", "backward")
    with ThreadPoolExecutor() as pool:
        for order, result in zip(orders, pool.map(lambda order: emulate(tree, order, *TESTS), orders), strict=True):
            print(f"  {order}: {passes(result)}")


def check_sanitize() -> None:
    """their emulation passes the tests with threads shuffled, under AddressSanitizer and UBSan"""
    sanitized()
    with ThreadPoolExecutor() as pool:
        for tests, result in zip(TESTS, pool.map(under_sanitizers, TESTS), strict=True):
            print(f"  {tests}: {passes(result)}")


def check_mutants() -> None:
    """the CUDA checks fail on a removed barrier, an off-by-one bound and a spill"""
    some = "tests/ops/test_mixture_ops.py::test_odd_sizes"
    with emulated().mutated("product.cuh", "__syncthreads();  // this stage has arrived", "//") as build:
        passes(build)
        caught("a removed barrier", emulate(emulated(), "forward", some), r"^FAILED \S+")
    # This read past the end changes no result, so only the sanitizer can see it.
    with sanitized().mutated("gradient.cu", "first + k < c.K && d < c.D", "first + k < c.K && d <= c.D") as build:
        passes(build)
        caught("an off-by-one bound", under_sanitizers(some), r"AddressSanitizer: heap-buffer-overflow")
    with compiled().mutated("gather.cu", "? 4 : 3)", "? 8 : 3)") as build:
        caught("too few registers", build, r"ptxas.*spilled")


def check_barriers() -> None:
    """the tests fail on the removal of any one block barrier or wait"""
    tree = emulated()
    for path in sorted((ROOT / "csrc/cuda").glob("*.cu*")):
        source = path.read_text()
        for barrier in re.finditer(r"^ *(__syncthreads|__pipeline_wait_prior)\(.*", source, re.MULTILINE):
            line = source.count("\n", 0, barrier.start()) + 1
            with tree.mutated(path.name, source, source[: barrier.start()] + source[barrier.end() :]) as build:
                passes(build)
                caught(f"{path.name}:{line}", emulate(tree, "shuffled", *TESTS), r"^FAILED \S+")
