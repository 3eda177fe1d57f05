// The views without a figure: classes and confusions, the list of mistakes, and the page's budget.

const PAGE_ROWS = 100;
const mistakeAddress = (index) => address({ view: "mistake", mistake: index, whole: state().whole });
const matches = (query, ...names) => names.some((name) => name.toLowerCase().includes(query.toLowerCase()));

// A search box over `results(query)`. The query goes into the address without a step in the history.
function searched(name, results) {
  const query = state().q ?? "";
  const found = el("div", {}, results(query));
  const input = ({ target }) => {
    history.replaceState(null, "", location.href.split("#")[0] + changed({ q: target.value || null }));
    found.replaceChildren(el("div", {}, results(target.value)));
  };
  const keydown = ({ key }) => key === "Enter" && found.querySelector("tbody a")?.click();
  return [el("input", { type: "search", placeholder: name, "aria-label": name, value: query, input, keydown }), found];
}

// A table of the first items, with a button for the rest.
function listing(id, title, headings, items, cells) {
  const box = el("section", { id });
  const fill = (count) => {
    const more = count < items.length && el("button", { click: showAll }, `Show all ${whole(items.length)}`);
    const rows = items.length ? table(headings, items.slice(0, count).map(cells)) : note("None.");
    box.replaceChildren();
    return filled(box, {}, [el("h2", {}, `${title} (${whole(items.length)})`), rows, more]);
  };
  const showAll = () => fill(items.length).querySelector(`tbody tr:nth-child(${PAGE_ROWS + 1}) a`)?.focus();
  return fill(PAGE_ROWS);
}

function overview() {
  const order = [...data.names.keys()].sort((a, b) => data.classes[b][0] - data.classes[a][0]);
  const classRow = (index) => {
    const [predicted, labelled, right] = data.classes[index];
    const ranks = Object.keys(data.graphs[index] ?? {}).join(", ") || "none";
    const accuracy = labelled ? `${percent(right)} of ${whole(labelled)}` : "";
    return [link(classAddress(index), data.names[index]), whole(predicted), accuracy, ranks];
  };
  const confusionRow = ([truth, prediction, count]) => [
    link(classAddress(truth, { versus: prediction }), `${data.names[truth]} → ${data.names[prediction]}`),
    whole(count),
  ];
  const results = (query) => {
    const classes = order.filter((index) => matches(query, data.names[index]) || query === String(index));
    const confusions = data.confusions.filter((pair) => matches(query, data.names[pair[0]], data.names[pair[1]]));
    return el(
      "div",
      { class: "columns" },
      listing("classes", "Classes", ["Class", "Predicted", "Right", "Graphs by"], classes, classRow),
      data.labelled
        ? listing("confusions", "Commonest confusions", ["True class → taken for", "Inputs"], confusions, confusionRow)
        : note("The atlas's data had no labels, so there are no confusions to show."),
    );
  };
  return sheet(
    el("h1", {}, `Atlas of ${data.headline}`),
    data.warnings.map((warning) => el("p", { class: "warning" }, `⚠ ${warning}`)),
    note("This page holds a part of what the atlas can answer. ", link("#view=about", "See which part"), "."),
    searched("Search classes", results),
  );
}

function mistakeList() {
  if (!data.mistakes) return missing("This page has no mistakes, because it was written without labelled data.");
  const row = ([index, mistake]) => {
    const { name, label: truth, prediction, confidence, graphs } = mistake;
    const image = graphs && el("img", { src: data.pictures[mistake.picture], alt: "", width: 56, height: 56 });
    const input = graphs ? el("a", { href: mistakeAddress(index), class: "neighbour" }, image, name) : name;
    return [input, percent(confidence), `${data.names[truth]} → ${data.names[prediction]}`];
  };
  const results = (query) => {
    const found = [...data.mistakes.entries()].filter(([, mistake]) =>
      matches(query, mistake.name, data.names[mistake.label], data.names[mistake.prediction]),
    );
    const headings = ["Input", "Confidence", "True class → taken for"];
    const [explained, others] = [true, false].map((has) => found.filter(([, mistake]) => "graphs" in mistake === has));
    return el(
      "div",
      { class: "columns" },
      listing("explained", "Explained", headings, explained, row),
      others.length > 0 && listing("listed", "Listed only, beyond the page's budget", headings, others, row),
    );
  };
  return sheet(el("h1", {}, "Mistakes, the most confident first"), searched("Search by class or file", results));
}

function about() {
  const layers = data.layers.map(({ name, grid, words }) => [name, grid.join(" × "), whole(words.length)]);
  return sheet(
    el("h1", {}, "What this page holds"),
    el("ul", { id: "budget" }, data.budget.map((line) => el("li", {}, line))),
    el("p", {}, "A word is a cluster of one layer's activations. A graph joins the words that lead to a class, ranked ",
      "by their effect on its logit, or by the likelihood that they occur together."),
    el("p", {}, "Tab moves, Enter opens, Esc closes the details, and / searches. The address names the view, so ",
      "whoever has this file can follow a link to it."),
    el("div", { class: "columns" }, table(["Layer", "Grid", "Words"], layers)),
  );
}

const sheet = (...children) => el("div", { class: "sheet" }, children);
const missing = (reason) => sheet(el("h1", { id: "missing" }, reason), el("p", {}, link("#view=about", "What this page holds")));
