"""One function for each command."""

import os
import re
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import torch

import pyig
from pyig.atlas import Atlas
from pyig.atlas.checkpoint import Checkpoint
from pyig.atlas.passes import from_rank, team
from pyig.atlas.summary import summary
from pyig.atlas.views import View
from pyig.network.names import classes_named
from pyig.network.zoo import Recipe
from pyig.store import check_writable


def demo(args: Namespace) -> None:
    from pyig.demo import run

    run(args.output)


def check(args: Namespace) -> int:
    from pyig.check import report

    text, ok = report()
    print(text)
    return 0 if ok else 1


def layers(args: Namespace) -> None:
    loaded = Recipe(args.model, args.weights).load(_device(args.device))
    if loaded.transform is None:
        raise ValueError(f"The size of the model's input is unknown. Have {args.model} return (model, transform).")
    print(pyig.layers(loaded.model, transform=loaded.transform))


def fit(args: Namespace) -> None:
    output: Path = args.output
    check_writable(output)
    if output.exists() and not args.overwrite:
        raise FileExistsError(f"{output} exists already. Choose another name, or add --overwrite.")
    progress = output.with_name(f"{output.name}.checkpoint")
    try:
        atlas = pyig.fit(
            args.model,
            args.data,
            args.layers,
            args.words[0] if args.words and len(args.words) == 1 else args.words,
            class_names=args.class_names,
            family=args.family,
            training=args.training,
            random_state=args.seed,
            weights=args.weights,
            device=_device(args.device),
            checkpoint=progress,
            announce=False,
        )
        if team()[0] == 0:
            atlas.save(output, args.overwrite)
    except BaseException as error:
        if progress.exists():
            error.add_note(f"Progress is kept in {progress}. The same command resumes from there.")
        raise
    from_rank(0, None)  # every process keeps its checkpoint until the atlas is safe
    Checkpoint(progress, "").remove()
    if team()[0] == 0:
        print(f"{atlas}\nWrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
        commonest = _typed_class(atlas, int(atlas.fitted.tables.class_sizes.argmax()))
        figure = re.sub(r"\W+", "-", commonest).strip("-")[:40] or "class"
        model = ["--model", args.model] if Recipe(args.model).runs_a_file else []
        _suggest("graph", str(output), *model, "--class", commonest, "-o", f"{figure}.svg")


def info(args: Namespace) -> None:
    opened = pyig.load(args.atlas)
    print(summary(opened.fitted, most_files=sys.maxsize) if isinstance(opened, Atlas) else opened)


def mistakes(args: Namespace) -> None:
    atlas = _open(args)
    found = atlas.mistakes(args.data)
    for mistake in found:
        print(mistake)
    print(f"{len(found):,} {'mistake' if len(found) == 1 else 'mistakes'}.")
    if found:
        given = {"--model": args.model, "--weights": args.weights, "--image": found[0].name}
        options = [part for option, value in given.items() if value for part in (option, value)]
        _suggest("graph", args.atlas, *options, "--label", _typed_class(atlas, found[0].label), "-o", "why.svg")


def graph(args: Namespace) -> None:
    if args.image is None and (args.target is None or args.label is not None):
        raise ValueError("Say what to explain: --class, or --image, which --label also needs.")
    if args.label is not None and (args.target is not None or args.ablation is not None):
        raise ValueError("--label draws two classes' graphs, so it goes with neither --class nor --ablation.")
    atlas = _open(args, args.data)
    options = {"n": args.n, "rank": args.rank, "whole_images": args.whole_images}
    if args.label is not None:
        _write(atlas.mistake_graphs(args.image, args.label, **options), args.output)
        return
    if args.image is None:
        view = atlas.class_graph(args.target, versus=args.versus, **options)
    else:
        view = atlas.image_graph(args.image, args.target, args.versus, **options)
    _write(view, args.output)
    if args.ablation is not None:
        _write(view.ablation(), args.ablation)


def path(args: Namespace) -> None:
    _write(_open(args).path(args.image, args.label), args.output)


def report(args: Namespace) -> None:
    atlas = _open(args)
    if args.data is not None and not atlas.fitted.has_data:
        atlas = _open(args, args.data)
    atlas.report(args.output, data=args.data, classes=args.classes)
    print(f"Wrote {args.output}.")


def _write(view: View, output: str) -> None:
    view.save(output)
    print(f"{view}\nWrote {output}.")


def _open(args: Namespace, data: str | None = None) -> Atlas:
    atlas = pyig.load(args.atlas, args.model, data, weights=args.weights, device=_device(args.device))
    if not isinstance(atlas, Atlas):
        raise ValueError(f"{args.atlas} holds a {type(atlas).__name__}, not an atlas. `pyig fit` makes one.")
    return atlas


def _device(name: str) -> str:
    """Under torchrun, each process takes its own GPU."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used here: {str(error).splitlines()[0]}") from None
    return name


def _typed_class(atlas: Atlas, index: int) -> str:
    """The shortest name that means this class alone on a command line, or else its index."""
    names = atlas.class_names
    spellings = (names[index].split(",")[0], names[index])
    return next((s for s in spellings if classes_named(s, names) == [index] and not s.startswith("-")), str(index))


def _suggest(*arguments: str) -> None:
    print(f"Next:\n  pyig {shlex.join(arguments)}")
