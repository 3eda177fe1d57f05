// The views that are lists: classes and confusions, mistakes, a layer's words, and the page's budget.

const PAGE_ROWS = 60;
const matches = (query, ...names) => names.some((name) => name.toLowerCase().includes(query.trim().toLowerCase()));
const confusionName = (truth, prediction) => `${data.names[truth]} → ${data.names[prediction]}`;
const sheet = (...children) => el("div", { class: "sheet" }, children);
const aboutLink = (words) => link("#view=about", words);
const missing = (reason, ...more) =>
  sheet(el("h1", { id: "missing" }, reason), el("p", {}, aboutLink("What this page holds")), more);

// A search box, and the box for its `results(query)`. The query goes into the address without a step in the history.
function searched(name, results) {
  const value = state().q ?? "";
  const found = el("div", {}, results(value));
  const input = ({ target }) => {
    history.replaceState(null, "", location.href.split("#")[0] + changed({ q: target.value || null }));
    found.replaceChildren(el("div", {}, results(target.value)));
  };
  const keydown = ({ key }) => key === "Enter" && found.querySelector("a")?.click();
  return [el("input", { type: "search", placeholder: name, "aria-label": name, value, input, keydown }), found];
}

// The first items as `draw` lays them out, with a button for the rest. A list that was opened stays open.
const openedLists = new Set();
function listing(id, title, items, draw) {
  const all = openedLists.has(id) || items.length <= PAGE_ROWS;
  const click = () => {
    openedLists.add(id);
    box.replaceWith(listing(id, title, items, draw));
    document.querySelectorAll(`#${id} :is(tbody tr, .tile)`)[PAGE_ROWS].querySelector("a")?.focus();
  };
  const box = el(
    "section",
    { id },
    el("h2", {}, `${title} (${whole(items.length)})`),
    items.length ? draw(all ? items : items.slice(0, PAGE_ROWS)) : note("None."),
    !all && el("button", { click }, `Show all ${whole(items.length)}`),
  );
  return box;
}

function classRow(index) {
  const [predicted, labelled, right] = data.classes[index];
  const ranks = data.graphs[index] ?? {};
  const [layer, word] = usualNodes(index)[0] ?? [];
  const face = word !== undefined && image(data.layers[layer].words[word].sheet, 72, 48);
  return [
    el("a", { href: classAddress(index), class: "pictured" }, face, data.names[index]),
    whole(predicted),
    labelled ? [bar(right), `${percent(right)} of ${whole(labelled)}`] : "",
    Object.keys(ranks).join(", ") || "none",
  ];
}

function confusionTable(confusions) {
  const row = ([truth, prediction, count]) => [
    link(classAddress(truth, { versus: prediction }), confusionName(truth, prediction)),
    [bar(count / confusions[0][2]), whole(count)],
  ];
  return table(["True class → taken for", "Inputs"], confusions.map(row));
}

function overview() {
  const order = [...data.names.keys()].sort((a, b) => data.classes[b][0] - data.classes[a][0]);
  const source = data.mistakes ? "the report's data" : "the atlas's data";
  const classTable = (classes) =>
    table(["Class", "Predicted", "Right in the atlas's data", "Graphs by"], classes.map(classRow));
  const results = (query) => {
    const classes = order.filter((index) => matches(query, data.names[index]) || query === String(index));
    const confusions = data.confusions.filter((pair) => matches(query, data.names[pair[0]], data.names[pair[1]]));
    return el(
      "div",
      { class: "columns" },
      listing("classes", "Classes", classes, classTable),
      data.labelled || data.mistakes
        ? listing("confusions", `Confusions in ${source}`, confusions, confusionTable)
        : note("The atlas's data had no labels, so there are no confusions to show."),
    );
  };
  return sheet(
    el("h1", {}, `Atlas of ${data.headline}`),
    data.warnings.map((warning) => el("p", { class: "warning" }, `⚠ ${warning}`)),
    note(
      "Open a class to see which visual words lead the network to it, or a confusion to set two side by side. ",
      "This page holds a part of what the atlas can answer: ",
      aboutLink("see which part"),
      ".",
    ),
    searched("Search classes", results),
  );
}

// A mistake without graphs leads to the comparison of its two classes.
function mistakeTiles(found, side) {
  const tile = ([index, mistake]) => {
    const href = mistake.graphs ? mistakeAddress(index) : classAddress(mistake.label, { versus: mistake.prediction });
    const title = `${mistake.name}: ${confusionName(mistake.label, mistake.prediction)}`;
    const lines = [data.names[mistake.label], `→ ${data.names[mistake.prediction]}`];
    return el(
      "div",
      { class: "tile" },
      el(
        "a",
        { href, title },
        "picture" in mistake && image(mistake.picture, side),
        lines.map((l) => el("span", {}, l)),
      ),
      el("span", { class: "faint" }, `${percent(mistake.confidence)} · ${mistake.name}`),
    );
  };
  return el("div", { class: "tiles", style: `--side: ${side}px` }, found.map(tile));
}

function mistakeList() {
  if (!data.mistakes) return missing("This page has no mistakes, because it was written without labelled data.");
  const { label, prediction } = state();
  const chosen = (wanted, index) => wanted === undefined || Number(wanted) === index;
  const results = (query) => {
    const found = [...data.mistakes.entries()].filter(
      ([, mistake]) =>
        chosen(label, mistake.label) &&
        chosen(prediction, mistake.prediction) &&
        matches(query, mistake.name, data.names[mistake.label], data.names[mistake.prediction]),
    );
    const [explained, others] = [true, false].map((has) => found.filter(([, mistake]) => "graphs" in mistake === has));
    return [
      listing("explained", "Explained", explained, (part) => mistakeTiles(part, 140)),
      others.length > 0 &&
        listing("listed", "Beyond the page's budget for graphs", others, (part) => mistakeTiles(part, 110)),
    ];
  };
  const occurring = (part) => [...new Set(data.mistakes.map((mistake) => mistake[part]))];
  const [search, found] = searched("Search by class or file", results);
  const filters = [
    ["True class", "label"],
    ["Taken for", "prediction"],
  ].map(([name, part]) => classChoice(name, part, "any", occurring(part)));
  return sheet(
    el("h1", {}, "Mistakes, the most confident first"),
    el("div", { class: "tools" }, search, filters),
    found,
  );
}

function wordList() {
  const layer = Number(state().layer ?? TOP - 1);
  const { name, words } = data.layers[layer];
  const order = [...words.keys()].sort((a, b) => words[b].frequency - words[a].frequency);
  const tile = (word) => {
    const key = `${layer}.${word}`;
    const marks = { "data-word": key, "data-key": `word 0 ${key}`, "aria-current": state().word === key && "true" };
    const title = el("span", {}, `${wordName(layer, word)} · ${percent(words[word].frequency)}`);
    const opener = el("a", { href: wordAddress(layer, word), ...marks }, image(words[word].sheet, 150, 100), title);
    return el("div", { class: "tile" }, opener, el("span", { class: "faint" }, mixText(words[word].mix)));
  };
  const results = (query) => {
    const leads = ({ mix }) => !query || (mix.length > 0 && matches(query, data.names[mix[0][0]]));
    const found = order.filter((word) => leads(words[word]) || query === String(word));
    return listing("words", "Words", found, (part) =>
      el("div", { class: "tiles", style: "--side: 150px" }, part.map(tile)),
    );
  };
  const [search, found] = searched("Search by commonest class, or number", results);
  const layers = data.layers.map((other, index) => [other.name, changed({ layer: index })]);
  const title = `The words of ${name}, the commonest first`;
  return workbench(title, [search, choice("Layer", layers, layer)], null, found, panel([], null));
}

function about() {
  const layers = data.layers.map(({ name, grid, words }) => [name, grid.join(" × "), whole(words.length)]);
  const terms = {
    Word: "A cluster of the activations at single positions of a layer. Its examples show what gives rise to it.",
    Effect: "The logits that a word adds to a class, by the gradient. A graph by effect shows what the network uses.",
    Likelihood: "A graph by likelihood shows the words that occur together, whether or not the network uses them.",
    Share: "The part of the upper word's receptive field that the lower word takes up.",
    "Log-ratio": "log₂ of how much likelier the lower word is in that field than anywhere.",
  };
  return sheet(
    el("h1", {}, "What this page holds"),
    el(
      "ul",
      { id: "budget" },
      data.budget.map((line) => el("li", {}, line)),
    ),
    el("h2", {}, "Terms"),
    el(
      "ul",
      {},
      Object.entries(terms).map(([term, meaning]) => el("li", {}, el("b", {}, `${term}. `), meaning)),
    ),
    el("h2", {}, "Keys and links"),
    el(
      "p",
      {},
      "Tab moves, Enter opens, Esc closes the details, and / searches. The arrows enter a graph and move among its words.",
    ),
    el("p", {}, "The address names the view, so whoever has this file can follow a link to it."),
    el("div", { class: "columns" }, table(["Layer", "Grid", "Words"], layers)),
  );
}
