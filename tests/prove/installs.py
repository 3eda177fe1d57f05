"""The ways to install pyig, each into a new environment outside the checkout."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.prove.trees import ROOT, passes, run


def check_installs() -> None:
    """the last commit installs from a clone, a git URL, an sdist and a wheel, and runs `pyig check` and `pyig demo`"""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clone, python = folder / "clone", folder / "venv/bin/python"
        passes(run(["git", "clone", ROOT, clone]))
        passes(run([sys.executable, "-m", "venv", folder / "venv"]))
        passes(run([python, "-m", "pip", "install", "build"]))
        passes(run([python, "-m", "build", "--outdir", folder, clone], PYIG_CUDA=""))  # the wheel comes from the sdist
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        no_nvcc = {"CUDACXX": os.devnull, "PYIG_CUDA": ""}
        ways = [(wheel, {}), (sdist, no_nvcc), (clone, {"PYIG_CUDA": "off"}), (f"git+{clone.as_uri()}", no_nvcc)]
        for source, variables in ways:
            passes(run([python, "-m", "pip", "install", source], folder, **variables))
            checked = run([python.with_name("pyig"), "check"], folder, PYTHONPATH="")
            passes(checked)
            if ("cuda is not built" in checked.stdout) != bool(variables or not shutil.which("nvcc")):
                sys.exit(f"{checked.stdout}\nFAILED: {source} has the wrong back ends.")
            passes(run([python.with_name("pyig"), "demo"], folder, PYTHONPATH=""))
            passes(run([python, "-m", "pip", "uninstall", "--yes", "inference-graphs"]))
            print(f"  {str(source).replace(name, '')} {variables or ''}", flush=True)
