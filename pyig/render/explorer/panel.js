// The panel beside a figure: one word or one edge, under the mistaken input if there is one.

// `otherwise` gives what it shows while nothing is selected.
function panel(sides, mistake, otherwise = () => note("Select a word for its details.")) {
  const { word, edge, spot, side = 0 } = state();
  const ends = (key) => key.split(".").map(Number);
  const chosen =
    (word && wordDetails(...ends(word), sides)) ||
    (edge && edgeDetails(...ends(edge), sides[side])) ||
    (spot && spotDetails(mistake, ...ends(spot)));
  const close = chosen && el("a", { href: changed(NO_PANEL), class: "close" }, "Close (Esc)");
  const details = el("section", { id: "details", tabindex: -1 }, close, chosen || otherwise());
  return el(
    "aside",
    { "aria-label": "Details" },
    mistake && el("div", { id: "input" }, inputDetails(mistake, word)),
    details,
  );
}

const section = (title, ...children) => [el("h3", {}, title), children];
const facts = (...pairs) =>
  el(
    "dl",
    {},
    pairs.filter(Boolean).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
  );

const INPUT_SIDE = 240,
  SPOTS = 1000; // a spot is a place in the input, in thousandths of its width and height

function inputDetails(mistake, key) {
  const click = (event) => {
    const { left, top, width, height } = event.currentTarget.getBoundingClientRect();
    const [x, y, across, down] = data.frame;
    const spot = [((event.clientX - left) / width - x) / across, ((event.clientY - top) / height - y) / down];
    if (spot.every((share) => share >= 0 && share < 1)) {
      go(changed({ ...NO_PANEL, spot: spot.map((share) => Math.floor(share * SPOTS)).join(".") }));
    }
  };
  const input = (...contents) =>
    drawing(INPUT_SIDE, INPUT_SIDE, { role: "img", "aria-label": "The input", click }, contents);
  if (!key) {
    const [x, y] = state().spot?.split(".").map(Number) ?? [];
    const box = { x: x - 15, y: y - 15, width: 30, height: 30, transform: framed(INPUT_SIDE, SPOTS, SPOTS) };
    const caption = "Point at a word to see where it occurs. Click the input for the words at that spot.";
    return [input(picture(mistake.picture, 0, 0, INPUT_SIDE), x >= 0 && outlined(box)), note(caption)];
  }
  const [layer, word] = key.split(".").map(Number);
  const [rows, columns] = data.layers[layer].grid;
  const [count, lead] = mistake.found[layer][word] ?? [0];
  const places = `${whole(count)} of ${whole(rows * columns)} positions`;
  const caption = [
    `${fullName(layer, word)}: ${rows * columns > 1 ? places : count ? "the input's own" : "not the input's"}`,
    count > 0 && `, ${signed(lead)} logits towards the mistake`,
    `. In this layer the input is more unusual than ${percent(mistake.unusualness[layer])} of the atlas's.`,
  ];
  return [input(marked(mistake, layer, word, INPUT_SIDE)), note(caption)];
}

function spotDetails(mistake, x, y) {
  const rows = data.layers.map(({ name, grid: [height, width] }, layer) => {
    const word = wordMap(mistake, layer)[Math.floor((y * height) / SPOTS) * width + Math.floor((x * width) / SPOTS)];
    return [name, wordLink(layer, word)];
  });
  return [el("h2", {}, "The words at this spot"), table(["Layer", "Word"], rows.reverse())];
}

function mistakeDetails(index) {
  const { label, prediction, tipping, found } = data.mistakes[index];
  const layer = data.telling;
  const described = (word) =>
    wordLink(layer, word, el("span", { class: "faint" }, mixText(data.layers[layer].words[word].mix.slice(0, 2))));
  const row = (word) => [described(word), signed(found[layer][word][1])];
  const absent = usualNodes(label).filter(([place, word]) => place === layer && !(word in found[layer]));
  const next = data.mistakes.findIndex((other, place) => place > index && other.graphs);
  return [
    el("h2", {}, "What tips the balance"),
    [prediction, label].map((target, side) =>
      tipping[side].length
        ? table([`For ${data.names[target]}`, "Logits"], tipping[side].map(row))
        : el("p", {}, `No word speaks for ${data.names[target]}.`),
    ),
    note(`The effect of the words of ${data.layers[layer].name} on the predicted logit less the true one.`),
    absent.length > 0 &&
      section(
        `In the graph of ${data.names[label]}, but absent here`,
        absent.map(([, word]) => el("p", { class: "absent" }, described(word))),
      ),
    el("p", {}, link(classAddress(label, { versus: prediction }), "Compare the two classes")),
    next >= 0 && el("p", {}, link(mistakeAddress(next), "Next mistake")),
  ];
}

function classDetails(targets) {
  const [predicted, labelled, right] = data.classes[targets[0]];
  const confusions = data.confusions.filter((pair) => targets.every((index) => pair.slice(0, 2).includes(index)));
  return [
    note("Select a word or an edge for its details."),
    targets.length === 1 &&
      facts(
        ["Inputs predicted as it", whole(predicted)],
        labelled && [`Right on its ${counted(labelled, "input")}`, percent(right)],
      ),
    confusions.length > 0 && section("Commonest confusions", confusionTable(confusions.slice(0, 6))),
    classMistakes(targets),
  ];
}

// The mistakes on one class, or on the first of two that were taken for the second.
function classMistakes([label, prediction]) {
  const found = [...(data.mistakes ?? []).entries()].filter(
    ([, mistake]) => mistake.label === label && mistake.prediction === (prediction ?? mistake.prediction),
  );
  const all = link(address({ view: "mistakes", label, prediction }), `List all ${whole(found.length)}`);
  const explained = found.filter(([, mistake]) => mistake.graphs).slice(0, 4);
  return found.length > 0 && section("Mistakes", mistakeTiles(explained, 140), el("p", {}, all));
}

function wordDetails(layer, word, sides) {
  const found = data.layers[layer].words[word];
  const isIt = (node) => node[0] === layer && node[1] === word;
  const scores = sides.flatMap(({ graph, rank, title }) =>
    graph.nodes
      .filter(isIt)
      .map((node) => [`${rank === "effect" ? "Effect" : "Score"} in the graph of ${title}`, scoreText(rank, node[2])]),
  );
  const mix = found.mix.map(([index, share]) => [classLink(index), [bar(share), percent(share)]]);
  const effects = found.effects.map(([index, effect]) => [classLink(index), signed(effect)]);
  const measured = Object.values(data.graphs).filter((ranks) => ranks.effect).length;
  return [
    el("h2", {}, fullName(layer, word)),
    drawing(312, 208, { id: "examples", role: "img", "aria-label": "Examples" }, examples(layer, word, 312)),
    state().whole && !hasWholes(found) && note("Crops only: its whole inputs are beyond the page's budget."),
    facts([`Share of all ${data.layers[layer].dense ? "inputs" : "positions"}`, percent(found.frequency)], ...scores),
    section("Classes", table([data.labelled ? "True class" : "Predicted class", "Share"], mix)),
    section(
      "Effect",
      effects.length > 0 && table(["Class", "Logits an input"], effects),
      note(`Through all the words above, for the classes that have graphs by effect (${measured}).`),
    ),
    section("Strongest above", neighbourTable(layer + 1, found.above, "above")),
    layer > 0 && section("Strongest below", neighbourTable(layer - 1, found.below, "below")),
  ];
}

function wordLink(layer, word, more) {
  if (layer === TOP) return classLink(word);
  const sheet = drawing(108, 72, { width: 108, "aria-hidden": "true" }, examples(layer, word, 108));
  const attributes = { href: wordAddress(layer, word), class: "pictured", "data-word": `${layer}.${word}` };
  return el("a", attributes, sheet, el("span", {}, wordName(layer, word), more));
}

function neighbourTable(layer, neighbours, id) {
  if (!neighbours.length) return note("None occurs with it more than by chance.");
  const rows = neighbours.map(([word, share, ratio]) => [wordLink(layer, word), percent(share), signed(ratio)]);
  return el("div", { id }, table([data.layers[layer]?.name ?? "Class", "Share", "Log-ratio"], rows));
}

function edgeDetails(layer, lower, upper, { graph }) {
  const [, , , share, ratio, effect] = graph.edges.find((e) => e[0] === layer && e[1] === lower && e[2] === upper);
  const [columns, peak, levels] = data.heats[`${layer}.${lower}.${upper}`];
  const cells = [...levels].map((level, place) => {
    const [x, y] = [place % columns, Math.floor(place / columns)];
    return shape("rect", { x, y, width: 1, height: 1, fill: data.palette[parseInt(level, 16)] });
  });
  const heat = { id: "heat", role: "img", "aria-label": "Heat map", "shape-rendering": "crispEdges" };
  return [
    el("h2", {}, `${fullName(layer, lower)} → ${fullName(layer + 1, upper)}`),
    el("div", { class: "ends" }, wordLink(layer, lower), "→", wordLink(layer + 1, upper)),
    facts(
      ["Share of the upper word's field", percent(share)],
      ["Log-ratio: log₂ of how much likelier it is there", signed(ratio)],
      effect !== null && ["Effect, in logits", signed(effect)],
    ),
    levels.length > 1 &&
      section(
        "Where it lies in the upper word's field",
        drawing(columns, levels.length / columns, heat, cells),
        note(`Over the atlas's data. Brighter is more often, from never (black) to ${percent(peak)} of the time.`),
      ),
  ];
}
