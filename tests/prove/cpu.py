"""The CPU kernels under sanitizers, another compiler and other processors.

On Debian the slow checks need the packages clang, qemu-user, g++-aarch64-linux-gnu and mmdebstrap.
"""

import sys
import sysconfig

from pyig import ops
from tests.prove.trees import PYTEST, ROOT, SANITIZERS, WORK, Tree, caught, passes, run, sanitizer_variables

TESTS = ["tests/ops", "tests/test_arguments.py"]
# The last torch on PyPI whose Arm wheel needs no CUDA libraries.
ARM_TORCH = "torch==2.9.1"
ARM_PACKAGES = ["numpy", "pytest", "hypothesis", "typing-extensions", "sympy"]


def check_memory() -> None:
    """the widest CPU kernels pass under AddressSanitizer and UBSan, which catch a planted overrun"""
    name = ops.backends()[0]
    tree, variables = Tree("memory", f"_{name}", SANITIZERS, "CMAKE_CXX_FLAGS_RELEASE=-O1"), sanitizer_variables()
    variables |= {"PYIG_CPU": name, "OMP_NUM_THREADS": "2"}
    print(f"  {name}:", passes(tree.pytest("-k", f"{name} or test_arguments", *TESTS, **variables)))
    with tree.mutated("cooccurrence.cpp", "map.data + B * map.H * map.W", "map.data + B * map.H * map.W + 1") as build:
        passes(build)
        caught("a read past the end", tree.pytest("-k", "test_large_maps", *TESTS, **variables), "heap-buffer-overflow")


def check_clang() -> None:
    """clang builds the CPU kernels without a warning, and they pass"""
    print(" ", passes(Tree("clang", "all", CXX="clang++").pytest(*TESTS, OMP_NUM_THREADS="2")))


def check_old_x86() -> None:
    """an x86 processor without AVX chooses the portable kernels, and they pass, under qemu"""
    python = ["qemu-x86_64", "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE", sys.executable]
    passes(run([*python, "-c", "from pyig import ops; assert ops.backends() == ['portable']"]))
    print(" ", passes(run([*python, *PYTEST, "tests/ops"], ROOT)))


def check_arm() -> None:
    """the portable kernels pass on 64-bit Arm, under qemu"""
    system, packages, version = WORK / "arm-system", WORK / "arm-packages", sysconfig.get_python_version()
    if not system.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        debs = f"--include=python{version},libpython{version}-dev,libstdc++6,libgomp1"
        passes(run(["mmdebstrap", "--variant=extract", "--arch=arm64", "--skip=check/qemu", debs, "bookworm", system]))
    if not packages.exists():
        wheels = ["--only-binary=:all:", *(f"--platform=manylinux_2_{n}_aarch64" for n in (17, 27, 28))]
        for wanted in (ARM_PACKAGES, ["--no-deps", ARM_TORCH]):  # pip would pick torch's dependencies for x86
            passes(run([sys.executable, "-m", "pip", "install", *wheels, "--target", packages, *wanted]))
    tree = Tree(
        "arm",
        "_portable",
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        f"Python_INCLUDE_DIR={system}/usr/include/python{version}",
        f"CMAKE_CXX_FLAGS=-idirafter {system}/usr/include",
        "PYTHON_MODULE_EXTENSION=.so",
        CXX="aarch64-linux-gnu-g++",
    )
    python = ["qemu-aarch64", "-L", system, system / f"usr/bin/python{version}"]
    print(" ", passes(run([*python, *PYTEST, "tests/ops"], tree.root, PYTHONPATH=str(packages))))
