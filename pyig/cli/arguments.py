"""The commands and their options."""

from argparse import ArgumentParser
from pathlib import Path

_MODEL = "timm:NAME, torchvision:NAME, hf:NAME, or file.py:function, which returns a model or (model, transform)"


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="pyig", description="See how a PyTorch network reached a decision.")
    commands = top.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, purpose: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        sub.add_argument("--traceback", action="store_true", help="show where an error happened")
        return sub

    demo = command("demo", "train three small networks and explain them, with no download")
    demo.add_argument("-o", "--output", type=Path, default=Path("pyig-demo"), help="a folder (default: pyig-demo)")

    layers = command("layers", "list a model's layers, with their grids and receptive fields")
    layers.add_argument("model", help=_MODEL)
    _add_model_options(layers)

    _add_fit(command("fit", "fit an atlas of a model on a folder of images"))

    info = command("info", "describe an atlas, and list every file that its fit skipped")
    info.add_argument("atlas")

    mistakes = command("mistakes", "list the images that the network gets wrong, the most confident first")
    _add_atlas(mistakes)
    mistakes.add_argument("data", help="a folder with a subfolder for each class")

    _add_graph(command("graph", "draw why the network chooses a class, overall or for one image"))

    path = command("path", "draw one image's path through the dense layers")
    _add_atlas(path)
    path.add_argument("--image", required=True, metavar="FILE")
    path.add_argument("--label", metavar="CLASS", help="the true class, to mark the flawed decision")
    path.add_argument("-o", "--output", required=True, help="a .svg, .png, .pdf, .dot or .json file")

    report = command("report", "write the explorer, one HTML file")
    _add_atlas(report)
    report.add_argument("--data", metavar="FOLDER", help="labelled images whose mistakes are to be shown")
    report.add_argument(
        "--class", dest="classes", action="append", metavar="CLASS", help="a class to cover in full; can be repeated"
    )
    report.add_argument("-o", "--output", required=True, help="an .html file")

    command("check", "show which back ends are built, and test each op against the reference")
    return top


def _add_model_options(sub: ArgumentParser) -> None:
    sub.add_argument("--weights", metavar="FILE", help="a state_dict for the model; the head is sized to fit it")
    sub.add_argument("--device", default="cpu", help="where the network runs, such as cuda (default: cpu)")


def _add_atlas(sub: ArgumentParser) -> None:
    sub.add_argument("atlas")
    sub.add_argument("--model", help=f"in place of the one that the atlas remembers: {_MODEL}")
    _add_model_options(sub)


def _add_fit(fit: ArgumentParser) -> None:
    fit.add_argument("model", help=_MODEL)
    fit.add_argument("data", help="a folder of images; subfolders, if any, name their classes")
    fit.add_argument("-o", "--output", type=Path, required=True, help="the atlas to write")
    fit.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    _add_model_options(fit)
    fit.add_argument("--class-names", metavar="FILE", help="one name a line, in the order of the model's outputs")
    fit.add_argument("--layers", nargs="+", metavar="NAME", help="as `pyig layers` lists them")
    fit.add_argument("--words", nargs="+", type=int, metavar="K", help="one number, or one for each layer")
    fit.add_argument("--family", choices=("auto", "rectified", "gaussian"), default="auto")
    fit.add_argument("--training", choices=("generative", "discriminative"), default="generative")
    fit.add_argument("--seed", type=int, default=0)


def _add_graph(graph: ArgumentParser) -> None:
    _add_atlas(graph)
    graph.add_argument("--class", dest="target", metavar="CLASS", help="a name or an index")
    graph.add_argument("--image", metavar="FILE", help="explain this image: its predicted class, or --class")
    rivals = graph.add_mutually_exclusive_group()
    rivals.add_argument("--versus", metavar="CLASS", help="why that class and not this one")
    rivals.add_argument("--label", metavar="CLASS", help="the true class of a misclassified --image: draw both graphs")
    graph.add_argument("--rank", choices=("effect", "likelihood"), default="effect", help="default: effect")
    graph.add_argument("-n", type=int, default=3, help="the most words a layer (default: 3)")
    graph.add_argument("--whole-images", action="store_true", help="show examples whole, not as crops")
    graph.add_argument("--ablation", metavar="FILE", help="also test the graph: print the drops, and plot them here")
    graph.add_argument("--data", metavar="FOLDER", help="in place of the images that the atlas remembers")
    graph.add_argument("-o", "--output", required=True, help="a .svg, .png, .pdf, .dot or .json file")
