"""The command line, as a user types it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file

import pyig
from pyig.cli import main
from pyig.network import network
from tests.specimens import trained_cnn, write_folder

MODEL = f"""
import sys
from pathlib import Path

sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from pyig.network import network
from tests.specimens import TRANSFORM, cnn

Path("ran").touch()


def build():
    return cnn(outputs=7), TRANSFORM


def build_for_small_batches():
    network._LARGEST_BATCH = 4
    return build()


def broken():
    return 1 / 0
"""
FIT = "fit net.py:build train --weights best.pt --words 4"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "net.py").write_text(MODEL)
    torch.save(trained_cnn().state_dict(), root / "best.pt")
    write_folder(root / "train")
    write_folder(root / "val", 6, seed=1)
    (root / "val/red/0005.png").rename(root / "val/blue/is red.png")
    return root


@pytest.fixture
def run(project, tmp_path, monkeypatch, capsys):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(command, status=0):
        assert main(shlex.split(command)) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        assert "Traceback" not in err
        return err if status else out

    return run


def suggested(output):
    return output.splitlines()[-1].strip().removeprefix("pyig ")


def test_each_command_gives_the_next(run):
    output = run(f"{FIT} -o a.atlas")
    assert "accuracy 100.0%" in output
    assert not list(Path().glob("*checkpoint*"))
    run(suggested(output))
    assert "blue" in Path("blue.svg").read_text()
    output = run("mistakes a.atlas val --model net.py:build")
    assert "val/blue/is red.png: blue taken for red\n1 mistake." in output
    run(suggested(output))
    assert "red" in Path("why.svg").read_text()


def test_a_named_model_and_its_weights_and_images_are_remembered(run):
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "small.pt")
    output = run("fit torchvision:squeezenet1_1 val --weights small.pt --layers features.8 --words 4 -o a.atlas")
    assert "--model" not in output
    run(suggested(output))
    Path("small.pt").rename("moved.pt")
    assert "--weights" in run(suggested(output), 1)
    run(f"{suggested(output)} --weights moved.pt")


def test_a_remembered_file_is_never_run(run):
    run(f"{FIT} -o a.atlas")
    Path("ran").unlink()
    assert "--model" in run("graph a.atlas --class red -o g.svg", 1)
    run("graph a.atlas --class red --rank likelihood -n 1 -o g.json")
    assert len(json.loads(Path("g.json").read_text())["nodes"]) == 2
    assert "4 x 4" in run("info a.atlas")
    assert ".html" in run("report a.atlas -o a.atlas", 1)
    assert not Path("ran").exists()


def test_class_names_paths_and_layers(run):
    Path("names.txt").write_bytes(b"\xef\xbb\xbfBlue\r\nGreen\r\nRed\r\n\r\n")
    assert "accuracy 100.0%" in run(f"{FIT} --class-names names.txt --layers 6 9 -o a.atlas")
    run("path a.atlas --model net.py:build --image 'val/blue/is red.png' --label Blue -o path.svg")
    assert "Red" in Path("path.svg").read_text()
    assert [line.split()[0] for line in run("layers net.py:build").splitlines() if line.endswith("*")] == ["2", "5"]


def test_a_graph_is_printed_and_tested(run):
    run(f"{FIT} -o a.atlas")
    output = run("graph a.atlas --model net.py:build --image train/red/0029.png -o g.json --ablation test.json")
    assert f"word {json.loads(Path('g.json').read_text())['nodes'][0]['word']} (" in output
    assert f"{json.loads(Path('test.json').read_text())['layers'][-1]['drops'][0]:7.2f}" in output


def test_an_existing_atlas_stops_the_fit_before_it_starts(run):
    Path("a.atlas").write_text("precious")
    assert "--overwrite" in run(f"{FIT} -o a.atlas", 1)
    assert not Path("ran").exists()
    assert "nearest" in run(f"{FIT} --layers 55 -o a.atlas --overwrite", 1)
    assert Path("a.atlas").read_text() == "precious"
    run(f"{FIT} -o a.atlas --overwrite")
    assert pyig.load("a.atlas").class_names == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit net.py:biuld train -o a.atlas", "'build'"),
        ("fit net.py:broken train -o a.atlas", "ZeroDivisionError"),
        ("fit net.py:build nowhere -o a.atlas", "no folder nowhere"),
        ("fit net.py:build train -o nowhere/a.atlas", "Cannot write"),
        ("fit net.py:build train --device tpu9 -o a.atlas", "--device tpu9"),
        ("fit net.py:build train --weights net.py -o a.atlas", "state_dict"),
        ("graph best.pt --class red -o g.svg", "pyig did not write it"),
        ("graph a.atlas -o g.svg", "--class, or --image"),
        ("graph a.atlas --image a.png --label red --ablation t.svg -o g.svg", "--ablation"),
        ("fit net.py:build train -o val --overwrite", "val: it is a folder"),
        ("layers net.py:cnn", "return (model, transform)"),
    ],
)
def test_errors_take_a_line(run, command, message):
    assert message in run(command, 1)


def test_two_processes_give_the_atlas_of_one(run, monkeypatch):
    monkeypatch.setattr(network, "_LARGEST_BATCH", network._LARGEST_BATCH)
    monkeypatch.setenv("PYTHONPATH", str(Path(pyig.__file__).parents[1]))
    Path("train/green/0012.png").write_text("damaged")
    command = "fit net.py:build_for_small_batches train --weights best.pt --layers 2 5 9 --words 3 -o"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "pyig"]
    done = subprocess.run([*launch, *command.split(), "two.atlas"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("green/0012.png") == 1
    run(f"{command} one.atlas")
    # Whole numbers must be equal. The number of threads changes the last bits of the rest.
    torch.testing.assert_close(load_file("two.atlas"), load_file("one.atlas"), rtol=1e-4, atol=1e-4)
    assert not list(Path().glob("*checkpoint*"))
