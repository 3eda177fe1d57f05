// The panel beside a figure: one word or one edge, under the mistaken input if there is one.

function panel(sides, mistake) {
  const { word, edge, side = 0 } = state();
  const ends = (key) => key.split(".").map(Number);
  let details = note("Select a word or an edge for its details.");
  if (word) details = wordDetails(...ends(word), sides);
  else if (edge) details = edgeDetails(...ends(edge), sides[side]);
  const close = (word || edge) && el("a", { href: changed(NO_PANEL), class: "close" }, "Close (Esc)");
  const input = mistake && el("div", { id: "input" }, inputDetails(mistake, word));
  return el("aside", { "aria-label": "Details" }, input, el("section", { id: "details", tabindex: -1 }, close, details));
}

function inputDetails(mistake, key) {
  const [layer, word] = (key ?? "").split(".").map(Number);
  const where = mistake.where[key];
  let caption = "Point at a word to see where it occurs.";
  if (where) {
    const [rows, columns] = data.layers[layer].grid;
    caption =
      `${fullName(layer, word)}: ${whole(where.count)} of ${counted(rows * columns, "position")}. In this layer the ` +
      `input is more unusual than ${percent(mistake.unusualness[layer])} of the atlas's.`;
  } else if (key) caption = `${fullName(layer, word)} is in no graph of this input, so the page lacks its places.`;
  return [drawing(240, 240, { role: "img", "aria-label": "The input" }, marked(mistake, layer, word, 240)), note(caption)];
}

const section = (title, ...children) => [el("h3", {}, title), children];
const facts = (...pairs) => el("dl", {}, pairs.filter(Boolean).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

function wordDetails(layer, word, sides) {
  const found = data.layers[layer].words[word];
  const scores = sides.flatMap(({ graph, rank, title }) =>
    graph.nodes
      .filter((node) => node[0] === layer && node[1] === word)
      .map((node) => [`${rank === "effect" ? "Effect" : "Score"} in the graph of ${title}`, scoreText(rank, node[2])]),
  );
  const bar = (share) => el("meter", { value: share, "aria-hidden": "true" });
  const effects = found.effects.map(([target, effect]) => [link(classAddress(target), data.names[target]), signed(effect)]);
  const most = Object.values(data.graphs).filter((ranks) => ranks.effect).length;
  return [
    el("h2", {}, fullName(layer, word)),
    drawing(312, 208, { id: "examples", role: "img", "aria-label": "Examples" }, examples(layer, word, 312)),
    state().whole && !hasWholes(found) ? note("Crops only: its whole inputs are beyond the page's budget.") : null,
    facts([`Share of all ${data.layers[layer].dense ? "inputs" : "positions"}`, percent(found.frequency)], ...scores),
    section("Classes", table([data.labelled ? "True class" : "Predicted class", "", "Share"], found.mix.map(([name, share]) => [name, bar(share), percent(share)]))),
    section(
      "Effect",
      effects.length > 0 && table(["Class", "Logits an input"], effects),
      note(`Through all the words above. Measured for the classes that have graphs by effect (${most}).`),
    ),
    section("Strongest above", neighbourTable(layer + 1, found.above, "above")),
    layer > 0 && section("Strongest below", neighbourTable(layer - 1, found.below, "below")),
  ];
}

function wordLink(layer, word) {
  if (layer === TOP) return link(classAddress(word), data.names[word]);
  const sheet = drawing(84, 56, { width: 84, "aria-hidden": "true" }, examples(layer, word, 84));
  return el("a", { href: wordAddress(layer, word), class: "neighbour" }, sheet, wordName(layer, word));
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
    section("Where it lies in the upper word's field", drawing(columns, levels.length / columns, heat, cells)),
    note(`Over the atlas's data. Brighter is more often, from never (black) to ${percent(peak)} of the time.`),
  ];
}
