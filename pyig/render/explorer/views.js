// The views with a figure: a class, two classes, and a mistake.

const RANKS = ["effect", "likelihood"];

function classView() {
  const { class: target, versus, rank: wantedRank, n: wantedSize } = state();
  const targets = (versus ? [target, versus] : [target]).map(Number);
  const lacking = targets.find((index) => !data.graphs[index]);
  if (lacking !== undefined) {
    const reason = data.classes[lacking][0] ? "it is beyond the page's budget" : "no input was predicted as it";
    return missing(`There is no graph of “${data.names[lacking]}”: ${reason}.`, classMistakes(targets));
  }
  const has = (rank, n) => targets.every((index) => data.graphs[index][rank]?.[n]);
  const rank = [wantedRank, ...RANKS].find((rank) => has(rank, data.size));
  const n = has(rank, wantedSize) ? wantedSize : data.size;
  const sides = targets.map((index) => {
    const graph = data.graphs[index][rank][n];
    const subtitle = `by ${rank}, from ${counted(graph.images, "input")} predicted as it`;
    return { graph, rank, target: index, title: data.names[index], subtitle };
  });
  const ranks = RANKS.map((other) => [other, has(other, data.size) && changed({ rank: other, edge: null })]);
  const sizes = data.sizes.map((size) => [size, has(rank, size) && changed({ n: size, edge: null })]);
  const others = Object.keys(data.graphs).filter((index) => index !== target);
  const shared = versus ? `: ${counted(sharedWords(sides).size, "shared word")}` : "";
  const title = sides.map((side) => side.title).join(" beside ") + shared;
  const tools = [
    choice("Rank", ranks, RANKS.indexOf(rank)),
    choice("Words", sizes, data.sizes.indexOf(Number(n))),
    classChoice("Compare with", "versus", "nothing", others),
    figureTools(title),
  ];
  const remark =
    !has("effect", data.size) && note("This page has no graph by effect for this view. ", aboutLink("Why?"));
  return workbench(
    title,
    tools,
    remark,
    graphFigure(sides),
    panel(sides, null, () => classDetails(targets)),
  );
}

function mistakeView() {
  const index = Number(state().mistake);
  const mistake = data.mistakes[index];
  const { show = data.layers[0].dense ? "path" : "both" } = state();
  const [truth, answer] = [data.names[mistake.label], data.names[mistake.prediction]];
  const side = (question, target, title, subtitle) => {
    const graph = mistake.graphs[question];
    return { graph, rank: "effect", target, title, subtitle: subtitle(percent(graph.probability)) };
  };
  const predicted = side("predicted", mistake.prediction, answer, (p) => `the predicted class, probability ${p}`);
  const labelled = side("true", mistake.label, truth, (p) => `the true class, probability ${p}`);
  const versus = side("versus", mistake.prediction, answer, () => `rather than ${truth}`);
  const shows = {
    both: ["Both classes", [predicted, labelled]],
    predicted: ["Predicted", [predicted]],
    true: ["True", [labelled]],
    versus: ["The difference", [versus]],
    ...(mistake.path && { path: ["Path", []] }),
  };
  const options = Object.entries(shows).map(([key, [name]]) => [name, changed({ show: key, edge: null, side: null })]);
  const sides = shows[show][1];
  const title = `${mistake.name}: ${truth} taken for ${answer}, ${percent(mistake.confidence)} sure`;
  const isPath = show === "path";
  const tools = [choice("Show", options, Object.keys(shows).indexOf(show)), figureTools(title)];
  const drawn = isPath ? pathFigure(mistake) : graphFigure(sides, mistake);
  const aside = panel(sides, mistake, () => mistakeDetails(index));
  return pointing(workbench(title, tools, isPath && el("p", {}, mistake.path.sentence), drawn, aside), mistake);
}

// Pointing at any word in the view, or moving the focus to it, marks it in the input.
function pointing(view, mistake) {
  let current = state().word;
  const point = ({ target }) => {
    const key = target.closest("[data-word]")?.dataset.word ?? state().word;
    if (key !== current) view.querySelector("#input").replaceChildren(...inputDetails(mistake, (current = key)));
  };
  return filled(view, { pointerover: point, focusin: point }, []);
}

function figureTools(title) {
  const toggle = (label, part, off, on) =>
    choice(
      label,
      [
        [off, changed({ [part]: null })],
        [on, changed({ [part]: 1 })],
      ],
      state()[part] ? 1 : 0,
    );
  const save = el("button", { click: () => saveFigure(title) }, "Save as SVG");
  return [toggle("Examples", "whole", "crops", "whole"), toggle("Zoom", "fit", "near", "fit"), save];
}

function workbench(title, tools, remark, contents, aside) {
  const work = [
    el("h1", {}, title),
    el("div", { class: "tools" }, tools),
    remark,
    el("div", { id: "stage" }, contents),
  ];
  return el("div", { class: "bench" }, el("div", { class: "work" }, work), aside);
}
