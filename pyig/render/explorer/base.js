// The data, the address, and the small parts that every view is made of.
// Text reaches the page through `append` and attributes alone, so a name is never read as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const TOP = data.layers.length; // the place of the classes, above the last layer

// The address's fragment is the whole state, so that links and the browser's history just work.
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (parts) => "#" + new URLSearchParams(Object.entries(parts).filter(([, value]) => value != null));
const changed = (parts) => address({ ...state(), ...parts });
const NO_PANEL = { word: null, edge: null, spot: null };
const wordAddress = (layer, word, side) => changed({ ...NO_PANEL, word: `${layer}.${word}`, side });
const elsewhere = (parts) => address({ ...parts, whole: state().whole, fit: state().fit }); // keeps the preferences
const classAddress = (index, more) => elsewhere({ view: "class", class: index, ...more });
const mistakeAddress = (index) => elsewhere({ view: "mistake", mistake: index });
const go = (fragment) => (location.hash = fragment);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Pictures are most of the file and come last, so that the page can be used while they are being read.
const loaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
function pictured(element, attribute, number) {
  const source = () => document.getElementById("pictures")?.children[number]?.value;
  const fill = () => element.setAttribute(attribute, source());
  if (source()) fill();
  else loaded.then(fill);
  return element;
}

const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const link = (href, ...children) => el("a", { href }, children);
const note = (...children) => el("p", { class: "faint" }, children);
const image = (number, width, height = width) =>
  pictured(el("img", { alt: "", width, height, loading: "lazy" }), "src", number);
const classLink = (index) => link(classAddress(index), data.names[index]);
const bar = (share) => el("span", { class: "bar" }, el("span", { style: `width: ${100 * share}%` }));
const at = (x, y) => `translate(${x} ${y})`;

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
// A share is never rounded to none or to all.
function percent(share) {
  const distance = Math.min(share, 1 - share);
  if (distance > 0 && distance < 0.001) return share < 0.5 ? "<0.1%" : ">99.9%";
  return (100 * share).toFixed(distance > 0 && (share < 0.0995 || share > 0.99) ? 1 : 0) + "%";
}
const signed = (value) =>
  value === null ? "n/a" : (value < 0 ? "−" : "+") + Math.abs(value).toFixed(Math.abs(value) < 100 ? 2 : 0);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const scoreText = (rank, score) => (rank === "effect" ? signed(score) : compact(score));
const mixText = (mix) =>
  mix.map(([index, share]) => `${data.names[index]}: ${percent(share)}`).join(", ") || "classes unknown";
const wordName = (layer, word) =>
  layer === TOP ? data.names[word] : `${data.layers[layer].dense ? "cluster" : "word"} ${word}`;
// The words of the graph that a class opens with.
const usualNodes = (index) => (data.graphs[index]?.effect ?? data.graphs[index]?.likelihood)?.[data.size].nodes ?? [];
const fullName = (layer, word) => wordName(layer, word) + (layer === TOP ? "" : ` of ${data.layers[layer].name}`);

// One of a few settings. An option is [label, address], and has no address where the page lacks it.
function choice(label, options, current) {
  const option = ([text, href], index) =>
    href
      ? el("a", { href, "aria-current": index === current && "true", "data-key": `${label} ${index}` }, text)
      : el("span", { "aria-disabled": "true", title: "Not in this page: see About" }, text);
  return el("div", { class: "choice", role: "group", "aria-label": label }, el("b", {}, label), options.map(option));
}

// A drop-down list of classes, which sets one part of the address.
function classChoice(label, part, none, indices) {
  const sorted = indices.toSorted((a, b) => data.names[a].localeCompare(data.names[b]));
  const option = (value) => el("option", { value, selected: String(value) === state()[part] }, data.names[value]);
  const change = ({ target }) => go(changed({ [part]: target.value || null, edge: null, side: null }));
  const select = el("select", { change, "data-key": part }, el("option", { value: "" }, none), sorted.map(option));
  return el("label", { class: "choice" }, el("b", {}, label), select);
}

function table(headings, rows) {
  const row = (cells, tag) =>
    el(
      "tr",
      {},
      cells.map((cell) => el(tag, {}, cell)),
    );
  return el(
    "table",
    {},
    el("thead", {}, row(headings, "th")),
    el(
      "tbody",
      {},
      rows.map((cells) => row(cells, "td")),
    ),
  );
}
