"""Gathering all that the explorer shows, within a budget that the page states."""

import html
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from pyig.atlas import explain, summary
from pyig.atlas.explain import Class
from pyig.atlas.fitted import Fitted
from pyig.atlas.mistakes import Mistake, mistakes
from pyig.atlas.passes import progress
from pyig.effects.choice import best
from pyig.effects.gradients import word_effects
from pyig.graph.describe import as_picture
from pyig.graph.likelihood import log_ratios
from pyig.graph.tables import Link, Tables
from pyig.render.explorer.contents import Case, ClassGraphs, Contents, Neighbour, Neighbours
from pyig.store import replacing

SIZES = (1, 3, 5)  # words a layer
USUAL_SIZE = 3
EFFECT_CLASSES = 16
SIZED_CLASSES = 100  # with likelihood graphs in every size
GRAPHED_CLASSES = 1000
EXPLAINED_MISTAKES = 40
LISTED_MISTAKES = 1000
CONFUSIONS = 500
_NEIGHBOURS = 5


@dataclass(frozen=True)
class Report:
    """A written explorer. It shows itself in a notebook."""

    path: Path

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        frame = 'title="pyig explorer" sandbox="allow-scripts allow-downloads" width="100%" height="760"'
        return f'<iframe {frame} style="border: 0" srcdoc="{page}"></iframe>'


def report(fitted: Fitted, path: str | os.PathLike[str], data: Any, classes: Iterable[Class] | None) -> Report:
    from pyig.render.explorer.page import page

    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The explorer is an HTML file, so it needs a file name that ends in .html, unlike {path}.")
    with replacing(path) as scratch:
        scratch.write_bytes(page(gather(fitted, data, classes), path.stem).encode())
    return Report(path.absolute())


def gather(fitted: Fitted, data: Any, classes: Iterable[Class] | None) -> Contents:
    """Run the network as far as the budget goes."""
    named = [] if classes is None else _named(fitted, classes)
    found = None if data is None else mistakes(fitted, data)
    tables = replace(fitted.tables, class_names=_distinct(fitted.tables.class_names))
    present = best(tables.class_sizes, len(tables.class_names))
    featured = present[:EFFECT_CLASSES] if classes is None else named
    # The page draws each word's examples once, so its graphs need not decode them.
    layers = tuple(replace(layer, examples=layer.examples[:, :0]) for layer in tables.layers)
    light = replace(fitted, tables=replace(tables, layers=layers))
    graphs = _class_graphs(light, list(dict.fromkeys(featured + present))[:GRAPHED_CLASSES], featured)
    cases = None if found is None else _cases(light, found, named)
    confusions = _confusions(tables, found)
    budget = [
        *_class_budget(fitted, graphs, len(present), len(featured)),
        _mistake_budget(found, cases or []),
        f"Confusions: {min(len(confusions), CONFUSIONS):,} of {len(confusions):,} pairs, the commonest first.",
    ]
    neighbours = [_neighbours(link) for link in tables.links]
    about = summary.headline(tables), _warnings(fitted), budget
    return Contents(tables, *about, SIZES, USUAL_SIZE, graphs, neighbours, cases, confusions[:CONFUSIONS])


def _named(fitted: Fitted, classes: Iterable[Class]) -> list[int]:
    listed = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    # The smallest graph checks that the class has images, and says which do if it has none.
    return list(dict.fromkeys(explain.class_graph(fitted, name, None, 1, "likelihood").target.word for name in listed))


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Add its index to each class that shares its name."""
    uses = Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))


def _class_graphs(fitted: Fitted, order: Sequence[int], featured: Sequence[int]) -> dict[int, ClassGraphs]:
    result = {}
    by_effect = featured if fitted.has_model and fitted.has_data else []
    with progress("Graphs by effect", len(by_effect), " classes") as bar:
        for target in by_effect:
            result[target] = _by_effect(fitted, target)
            bar.update()
    with progress("Graphs by likelihood", len(order), " classes") as bar:
        for place, target in enumerate(order):
            sizes = SIZES if place < SIZED_CLASSES or target in featured else (USUAL_SIZE,)
            graphs = result.setdefault(target, ClassGraphs({}, {})).graphs
            graphs["likelihood"] = {n: explain.class_graph(fitted, target, None, n, "likelihood") for n in sizes}
            bar.update()
    return result


def _by_effect(fitted: Fitted, target: int) -> ClassGraphs:
    network = fitted.network
    try:
        inputs = fitted.class_inputs(target, explain.EFFECT_IMAGES)
    except ValueError as error:  # other data than the atlas's own may lack a class
        warnings.warn(f"The explorer has no graph by effect for one class. {error}", stacklevel=2)
        return ClassGraphs({}, {})
    run = network.run(inputs, fitted.layer_names, grad=True)
    graphs = {n: explain.class_graph(fitted, target, None, n, "effect", run) for n in SIZES}
    return ClassGraphs({"effect": graphs}, word_effects(run.logits, run.maps, fitted.words_of(run.maps), target))


def _cases(fitted: Fitted, found: Sequence[Mistake], named: Sequence[int]) -> list[Case]:
    """Take each true class's most confident mistake, then each one's second, and so on: the named classes' first."""
    seen: Counter[int] = Counter()
    turns = []
    for mistake in found:
        turns.append((0 if mistake.label in named else 1 if mistake.prediction in named else 2, seen[mistake.label]))
        seen[mistake.label] += 1
    order = sorted(range(len(found)), key=turns.__getitem__)
    cases, left = {}, EXPLAINED_MISTAKES
    with progress("Graphs of mistakes", min(len(found), left), " mistakes") as bar:
        for place in order[:LISTED_MISTAKES]:
            cases[place] = _case(fitted, found[place], left > 0)
            if cases[place].graphs:
                left -= 1
                bar.update()
    return [cases[place] for place in sorted(cases)]


def _case(fitted: Fitted, mistake: Mistake, explained: bool) -> Case:
    predicted, true, tables = mistake.prediction, mistake.label, fitted.tables
    # The file's name alone: its folders would tell a reader of the page about the writer's machine.
    name = f"input {mistake.index}" if mistake.name is None else os.path.basename(mistake.name)
    case = Case(name, true, predicted, mistake.confidence)
    try:
        example = mistake.input
    except ValueError:  # data that can be read only once, with more mistakes than are held
        return case
    case = replace(case, picture=as_picture(tables, tables.look.picture(example)))
    if not explained:
        return case
    run = fitted.network.run(example[None], fitted.layer_names, grad=True)
    questions = {"predicted": (predicted, None), "true": (true, None), "versus": (predicted, true)}
    graphs = {
        question: explain.image_graph(fitted, example, *classes, USUAL_SIZE, "effect", run)
        for question, classes in questions.items()
    }
    words = fitted.words_of(run.maps)
    pro, contra = (word_effects(run.logits, run.maps, words, target) for target in (predicted, true))
    maps = {layer: found[0].cpu().numpy() for layer, found in words.items()}
    path = explain.path(fitted, example, true) if tables.layers[-1].dense else None
    return replace(
        case, graphs=graphs, words=maps, leads={layer: pro[layer] - contra[layer] for layer in words}, path=path
    )


def _confusions(tables: Tables, found: Sequence[Mistake] | None) -> list[tuple[int, int, int]]:
    """Count them among the mistakes if data was given: the atlas's own may be the training set, which has few."""
    if found is None:
        counts = Counter({(label, taken): n for label, taken, n in tables.confusions.tolist() if label != taken})
    else:
        counts = Counter((mistake.label, mistake.prediction) for mistake in found)
    return [(*pair, count) for pair, count in counts.most_common()]


def _neighbours(link: Link) -> Neighbours:
    """Rank each word's neighbours as a graph by likelihood does, over all the data."""
    ratios = log_ratios(link.counts, range(len(link.counts)))
    shares = link.counts / link.counts.sum(1, keepdim=True).clamp(min=1)

    def strongest(scores: Tensor, shares: Tensor, ratios: Tensor) -> list[Neighbour]:
        return [Neighbour(word, float(shares[word]), float(ratios[word])) for word in best(scores, _NEIGHBOURS)]

    tables = link.counts * ratios, shares, ratios
    return Neighbours(list(map(strongest, *tables)), list(map(strongest, *(table.T for table in tables))))


def _class_budget(fitted: Fitted, classes: dict[int, ClassGraphs], n_present: int, n_featured: int) -> list[str]:
    sizes = f"{', '.join(map(str, SIZES[:-1]))} and {SIZES[-1]}"
    sized = sum(len(found.graphs["likelihood"]) == len(SIZES) for found in classes.values())
    by_effect = sum("effect" in found.graphs for found in classes.values())
    lines = [
        f"Graphs by likelihood: {len(classes):,} of the {n_present:,} classes that inputs were predicted as, the "
        f"largest first. {sized:,} come with {sizes} words a layer"
        + (f", and the rest with {USUAL_SIZE}." if sized < len(classes) else "."),
        f"Graphs by effect: {by_effect:,} of those classes, each from at most {explain.EFFECT_IMAGES} inputs.",
    ]
    if not (fitted.has_model and fitted.has_data):
        lines[1] += " They need the model and its inputs: pyig.load(path, model, data), or --model and --data."
    elif by_effect < n_featured:
        lines[1] += f" The data had no usable inputs for {n_featured - by_effect:,} more."
    elif by_effect < n_present:
        lines[1] += " Choose others with report(classes=[...]) or --class."
    return lines


def _mistake_budget(found: Sequence[Mistake] | None, cases: Sequence[Case]) -> str:
    if found is None:
        return "Mistakes: none, because no labelled data was given. Add it with report(data=...) or --data."
    explained = sum(bool(case.graphs) for case in cases)
    line = f"Mistakes: {len(found):,} found, {len(cases):,} listed and {explained:,} explained"
    line += f", with {USUAL_SIZE} words a layer."
    if explained < len(found):
        line += " Each true class's most confident one is taken first, then each one's second."
        line += " Those of the classes in report(classes=[...]) or --class come before all others."
    return line


def _warnings(fitted: Fitted) -> list[str]:
    """Say what limits the atlas, without the names of files and folders that its own notes hold."""
    tables = fitted.tables
    skipped = len(fitted.subject.origin.skipped)
    notes = [
        summary.accuracy_note(tables),
        f"Files that could not be read when the atlas was fitted: {skipped:,}." if skipped else None,
        None if all(link.exact.all() for link in tables.links) else "The small counts of some classes are estimates.",
    ]
    return [note for note in notes if note]
