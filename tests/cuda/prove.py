"""Check the CUDA kernels without a GPU: python -m tests.cuda.prove [check ...]

compile    nvcc builds them for sm_90 with no warning and no spill, and the module loads without a driver
orders     the emulation passes the tests, with threads scheduled forward and backward
sanitize   and shuffled, under AddressSanitizer and UBSan
mutants    those checks fail on a removed barrier, an off-by-one bound and a spill
barriers   the tests fail on the removal of any one block barrier or wait (slow, and not run by default)

The CPU kernels must be built already. All work is on copies under build/prove.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/prove"
TESTS = ["tests/cuda", "tests/ops"]
TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.*"
STRICT = "--Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1"


def run(command: list[object], cwd: Path = ROOT, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, text=True, timeout=1200, **output)


def passes(result: subprocess.CompletedProcess[str]) -> str:
    """Give the last line of a command that must succeed."""
    if result.returncode:
        sys.exit(f"{result.stdout[-8000:]}\nFAILED: {' '.join(result.args)}")
    return result.stdout.strip().rpartition("\n")[2]


def caught(what: str, result: subprocess.CompletedProcess[str], sign: str) -> None:
    """A check must fail, and for the right reason."""
    if not (result.returncode and (found := re.search(sign, result.stdout, re.MULTILINE))):
        sys.exit(f"{result.stdout[-3000:]}\nFAILED: {what} was not caught.")
    print(f"  {what}: caught by {found[0]}")


class Tree:
    """A copy of the project, in which one module is built."""

    def __init__(self, name: str, module: str, *options: str, **variables: str) -> None:
        self.root, self.module = WORK / name, module
        self.variables = {"PYIG_CUDA": "off"} | variables
        for folder in ("csrc", "pyig", "tests"):
            shutil.rmtree(self.root / folder, ignore_errors=True)
            ignored = shutil.ignore_patterns("__pycache__", "_emulated.*", "_cuda.*")
            shutil.copytree(ROOT / folder, self.root / folder, ignore=ignored)
        for file in ("CMakeLists.txt", "pyproject.toml"):
            shutil.copy2(ROOT / file, self.root)
        settings = [
            f"Python_EXECUTABLE={sys.executable}",
            f"pybind11_DIR={passes(run([sys.executable, '-m', 'pybind11', '--cmakedir']))}",
            f"CMAKE_LIBRARY_OUTPUT_DIRECTORY={self.root / 'pyig/ops'}",
            "CMAKE_COMPILE_WARNING_AS_ERROR=ON",
            "PYIG_EMULATED=ON",
            *options,
        ]
        passes(run(["cmake", "-B", "build", "-G", "Ninja", *(f"-D{s}" for s in settings)], self.root, **self.variables))
        passes(self.build())

    def build(self) -> subprocess.CompletedProcess[str]:
        return run(["ninja", "-C", "build", self.module], self.root, **self.variables)

    def pytest(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "--tb=short", *arguments]
        return run(command, self.root, OMP_NUM_THREADS="1", **variables)

    def emulate(self, order: str, *tests: str, **variables: str) -> subprocess.CompletedProcess[str]:
        return self.pytest("--backend=emulated", *tests, PYIG_EMULATED_ORDER=order, **variables)

    @contextmanager
    def mutated(self, file: str, old: str, new: str) -> Iterator[subprocess.CompletedProcess[str]]:
        """Build with the one occurrence of `old` replaced."""
        path = self.root / "csrc/cuda" / file
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"FAILED: {file} must hold {old!r} exactly once. Update the mutant.")
        path.write_text(source.replace(old, new))
        try:
            yield self.build()
        finally:
            path.write_text(source)
            for stale in (self.root / "build").rglob(f"{file}.o" if file.endswith(".cu") else "*.cu.o"):
                stale.unlink()  # the next run's copy of the source will look older than it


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
    return Tree("emulated", "_emulated")


@cache
def sanitized() -> Tree:
    return Tree("sanitized", "_emulated", f"CMAKE_CXX_FLAGS={SANITIZERS}")


def under_sanitizers(*tests: str) -> subprocess.CompletedProcess[str]:
    # Python loads no C++ runtime by itself, and the sanitizer needs one to pass exceptions on.
    libraries = [passes(run(["c++", f"-print-file-name={name}"])) for name in ("libasan.so", "libstdc++.so")]
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return sanitized().emulate("shuffled", *tests, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS=options)


def check_compile() -> None:
    print(" ", passes(compiled().pytest("tests/cuda/test_host.py")))


def check_orders() -> None:
    tree, orders = emulated(), ("forward", "backward")
    with ThreadPoolExecutor() as pool:
        for order, result in zip(orders, pool.map(lambda order: tree.emulate(order, *TESTS), orders), strict=True):
            print(f"  {order}: {passes(result)}")


def check_sanitize() -> None:
    print("  shuffled:", passes(under_sanitizers(*TESTS)))


def check_mutants() -> None:
    some = "tests/ops/test_mixture_ops.py::test_odd_sizes"
    with emulated().mutated("score.cu", "__syncthreads();  // the sheets lie over the stages", "") as build:
        passes(build)
        caught("a removed barrier", emulated().emulate("forward", some), r"^FAILED \S+")
    # This read past the end changes no result, so only the sanitizer can see it.
    with sanitized().mutated("gradient.cu", "first + k < c.K && d < c.D", "first + k < c.K && d <= c.D") as build:
        passes(build)
        caught("an off-by-one bound", under_sanitizers(some), r"AddressSanitizer: heap-buffer-overflow")
    with compiled().mutated("gather.cu", "U == 2 ? 4 : 3", "8") as build:
        caught("too few registers", build, r"ptxas.*spilled")


def check_barriers() -> None:
    tree = emulated()
    for path in sorted((ROOT / "csrc/cuda").glob("*.cu*")):
        source = path.read_text()
        for barrier in re.finditer(r"^ *(__syncthreads|__pipeline_wait_prior)\(.*", source, re.MULTILINE):
            line = source.count("\n", 0, barrier.start()) + 1
            with tree.mutated(path.name, source, source[: barrier.start()] + source[barrier.end() :]) as build:
                passes(build)
                caught(f"{path.name}:{line}", tree.emulate("shuffled", *TESTS), r"^FAILED \S+")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["compile", "orders", "sanitize", "mutants"]:
        if f"check_{name}" not in globals():
            sys.exit(__doc__)
        print(name, flush=True)
        started = time.monotonic()
        globals()[f"check_{name}"]()
        print(f"  passed in {time.monotonic() - started:.0f} s", flush=True)
