"""Copies of the project under build/prove, each built in its own way, and commands that must pass or fail there."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/prove"
PYTEST = ["-m", "pytest", "-qx", "--capture=sys", "--tb=short"]
SANITIZERS = "CMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all -g1"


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
    """A copy of the project, in which one target is built."""

    def __init__(self, name: str, target: str, *options: str, **variables: str) -> None:
        self.root, self.target = WORK / name, target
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
            *options,
        ]
        passes(run(["cmake", "-B", "build", "-G", "Ninja", *(f"-D{s}" for s in settings)], self.root, **self.variables))
        passes(self.build())

    def build(self) -> subprocess.CompletedProcess[str]:
        return run(["ninja", "-C", "build", self.target], self.root, **self.variables)

    def pytest(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        return run([sys.executable, *PYTEST, *arguments], self.root, **{"OMP_NUM_THREADS": "1"} | variables)

    @contextmanager
    def mutated(self, file: str, old: str, new: str) -> Iterator[subprocess.CompletedProcess[str]]:
        """Build with the one occurrence of `old` replaced."""
        (path,) = (self.root / "csrc").rglob(file)
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"FAILED: {file} must hold {old!r} exactly once. Update the mutant.")
        path.write_text(source.replace(old, new))
        try:
            yield self.build()
        finally:
            path.write_text(source)
            for stale in (self.root / "build").rglob("*.cu.o" if file.endswith(".cuh") else f"{file}.o"):
                stale.unlink()  # the next run's copy of the source will look older than it


def sanitizer_variables() -> dict[str, str]:
    # Python loads no C++ runtime by itself, and the sanitizer needs one to pass exceptions on.
    libraries = [passes(run(["c++", f"-print-file-name={name}"])) for name in ("libasan.so", "libstdc++.so")]
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
