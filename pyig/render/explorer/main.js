// The views with a figure, and the way from the address to the view.

const RANKS = ["effect", "likelihood"];

function classView() {
  const { class: target, versus, rank: wantedRank, n: wantedSize } = state();
  const targets = versus ? [target, versus] : [target];
  const lacking = targets.find((index) => !data.graphs[index]);
  if (lacking !== undefined) {
    const reason = data.classes[lacking][0] ? "it is beyond the page's budget" : "no input was predicted as it";
    return missing(`There is no graph of “${data.names[lacking]}”: ${reason}.`);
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
  const own = data.mistakes?.some(({ label, prediction }) => [label, prediction].includes(Number(target)));
  const tools = [
    choice("Rank", ranks, RANKS.indexOf(rank)),
    sizeChoice(n, (size) => has(rank, size)),
    rivalChoice(target, versus),
    own && link(address({ view: "mistakes", q: data.names[target] }), "Its mistakes"),
  ];
  const shared = versus ? `: ${counted(sharedWords(sides).size, "shared word")}` : "";
  const remark = !has("effect", data.size) && note("This page has no graph by effect for this view. ", link("#view=about", "Why?"));
  return workbench(sides.map((side) => side.title).join(" beside ") + shared, tools, remark, graphFigure(sides), sides);
}

function sizeChoice(current, has) {
  const options = data.sizes.map((n) => [n, has(n) && changed({ n, edge: null })]);
  return choice("Words", options, data.sizes.indexOf(Number(current)));
}

function rivalChoice(target, versus) {
  const others = Object.keys(data.graphs).filter((index) => index !== target);
  others.sort((a, b) => data.names[a].localeCompare(data.names[b]));
  const options = others.map((index) => el("option", { value: index, selected: index === versus }, data.names[index]));
  const change = (event) => go(changed({ versus: event.target.value || null, edge: null, side: null }));
  const select = el("select", { change, "data-key": "versus" }, el("option", { value: "" }, "nothing"), options);
  return el("label", { class: "choice" }, el("b", {}, "Compare with"), select);
}

function mistakeView() {
  const mistake = data.mistakes[state().mistake];
  const { show = "both", n = data.size } = state();
  const [truth, answer] = [data.names[mistake.label], data.names[mistake.prediction]];
  const side = (name, target, title, subtitle) => {
    const graph = mistake.graphs[name][n];
    return { graph, rank: "effect", target, title, subtitle: `${subtitle}, probability ${percent(graph.probability)}` };
  };
  const predicted = side("predicted", mistake.prediction, answer, "the predicted class");
  const labelled = side("true", mistake.label, truth, "the true class");
  const versus = side("versus", mistake.prediction, `${answer} rather than ${truth}`, "the difference of their logits");
  const shows = {
    both: ["Both classes", [predicted, labelled]],
    predicted: ["Predicted", [predicted]],
    true: ["True", [labelled]],
    versus: ["The difference", [versus]],
    ...(mistake.path && { path: ["Path", []] }),
  };
  const options = Object.entries(shows).map(([key, [name]]) => [name, changed({ show: key, edge: null, side: null })]);
  const sides = shows[show][1];
  const tools = [choice("Show", options, Object.keys(shows).indexOf(show)), show !== "path" && sizeChoice(n, () => true)];
  const title = `${mistake.name}: ${truth} taken for ${answer}, ${percent(mistake.confidence)} sure`;
  if (show === "path") return workbench(title, tools, el("p", {}, mistake.path.sentence), pathFigure(mistake), sides, mistake);
  return workbench(title, tools, null, graphFigure(sides, mistake), sides, mistake);
}

function workbench(title, tools, remark, drawn, sides, mistake) {
  const kinds = [["crops", changed({ whole: null })], ["whole", changed({ whole: 1 })]];
  const save = el("button", { click: () => saveFigure(title) }, "Save as SVG");
  const bar = el("div", { class: "tools" }, tools, choice("Examples", kinds, state().whole ? 1 : 0), save);
  if (mistake) {
    const point = (key) => document.getElementById("input").replaceChildren(...inputDetails(mistake, key));
    const enter = (event) => point(event.target.closest("[data-word]")?.dataset.word ?? state().word);
    filled(drawn, { pointerover: enter, pointerleave: () => point(state().word) }, []);
    // On the HTML around it: a listener for focus would make the SVG itself a stop for Tab.
    drawn = el("div", { focusin: enter }, drawn);
  }
  const stage = el("div", { id: "stage" }, drawn);
  return el("div", { class: "bench" }, el("div", { class: "work" }, el("h1", {}, title), bar, remark, stage), panel(sides, mistake));
}

// The copy carries its looks as attributes, which every SVG program reads, and has no links into this page.
const LOOKS = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "stroke-opacity", "vector-effect"];
function saveFigure(title) {
  const original = document.getElementById("figure");
  const copy = original.cloneNode(true);
  const twins = copy.querySelectorAll("*");
  original.querySelectorAll("*").forEach((element, index) => {
    const style = getComputedStyle(element);
    if (element.matches("a")) twins[index].removeAttribute("href");
    if (element.matches("rect, path, text")) {
      for (const name of LOOKS) twins[index].setAttribute(name, style.getPropertyValue(name));
    }
  });
  copy.removeAttribute("style");
  filled(copy, { width: original.viewBox.baseVal.width, height: original.viewBox.baseVal.height }, []);
  // XML cannot hold control characters.
  const text = new XMLSerializer().serializeToString(copy).replace(/[\0-\x1f\ufffe\uffff]/g, " ");
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  el("a", { href, download: title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 80) + ".svg" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const VIEWS = { overview, class: classView, mistakes: mistakeList, mistake: mistakeView, about };
const main = document.querySelector("main");
const go = (fragment) => (location.hash = fragment);
let before = {};

function show() {
  const now = state();
  const same = ["view", "class", "mistake"].every((key) => now[key] === before[key]);
  const focused = document.activeElement?.dataset?.key;
  const { scrollTop = 0, scrollLeft = 0 } = (same && document.getElementById("stage")) || {};
  try {
    main.replaceChildren(VIEWS[now.view ?? "overview"]());
  } catch (error) {
    // An address can be typed, or come from another atlas's page.
    console.warn(error);
    main.replaceChildren(missing("This page has no such view. The link may belong to another file."));
  }
  document.getElementById("stage")?.scrollTo(scrollLeft, scrollTop);
  document.title = `${main.querySelector("h1").textContent} · ${data.title}`;

  // Focus follows the reader into the details, back out of them, or stays on the control that was used.
  const keyed = (key) => [...main.querySelectorAll("[data-key]")].find((element) => element.dataset.key === key);
  const [selected, earlier] = [now, before].map(({ word, edge, side = 0 }) =>
    word ? `word ${side} ${word}` : edge && `edge ${side} ${edge}`,
  );
  const opened = selected && selected !== earlier && !focused?.startsWith("cluster");
  const target = same && (opened ? document.getElementById("details") : keyed(focused) ?? keyed(earlier));
  (target || main).focus({ preventScroll: true });
  before = now;
}

// In a notebook's frame a bare fragment would lead to the notebook's own address.
document.addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (!href?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(href);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && (state().word || state().edge)) go(changed(NO_PANEL));
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

filled(document.querySelector("header"), {}, [
  el("b", {}, `pyig · ${data.title}`),
  el("nav", {}, link("#view=overview", "Classes"), link("#view=mistakes", "Mistakes"), link("#view=about", "About")),
  el("button", { click: switchTheme }, "Light / dark"),
]);
addEventListener("hashchange", show);
show();
