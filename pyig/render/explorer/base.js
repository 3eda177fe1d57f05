// The data, the address, and the small parts that every view is made of.
// Text reaches the page through `append` and attributes alone, so a name is never read as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const TOP = data.layers.length; // the place of the classes, above the last layer

// The address's fragment is the whole state, so that links and the browser's history just work.
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (parts) => "#" + new URLSearchParams(Object.entries(parts).filter(([, value]) => value != null));
const changed = (parts) => address({ ...state(), ...parts });
const NO_PANEL = { word: null, edge: null };
const wordAddress = (layer, word, side) => changed({ ...NO_PANEL, word: `${layer}.${word}`, side });
const classAddress = (index, more) => address({ view: "class", class: index, whole: state().whole, ...more });

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}
const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const link = (href, ...children) => el("a", { href }, children);
const note = (...children) => el("p", { class: "faint" }, children);
const at = (x, y) => `translate(${x} ${y})`;

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) =>
  share > 0 && share < 0.001 ? "<0.1%" : (100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0) + "%";
const signed = (value) =>
  value === null ? "n/a" : (value < 0 ? "−" : "+") + Math.abs(value).toFixed(Math.abs(value) < 100 ? 2 : 0);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const scoreText = (rank, score) => (rank === "effect" ? signed(score) : compact(score));
const mixText = (mix) => mix.map(([name, share]) => `${percent(share)} ${name}`).join(", ") || "no members";
const wordName = (layer, word) =>
  layer === TOP ? data.names[word] : `${data.layers[layer].dense ? "cluster" : "word"} ${word}`;
const fullName = (layer, word) => wordName(layer, word) + (layer === TOP ? "" : ` of ${data.layers[layer].name}`);

// One of a few settings. An option is [label, address], and has no address where the page lacks it.
function choice(label, options, current) {
  const option = ([text, href], index) =>
    href
      ? el("a", { href, "aria-current": index === current && "true", "data-key": `${label} ${index}` }, text)
      : el("span", { "aria-disabled": "true", title: "Not in this page: see About" }, text);
  return el("div", { class: "choice", role: "group", "aria-label": label }, el("b", {}, label), options.map(option));
}

function table(headings, rows) {
  const row = (cells, tag) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, el("thead", {}, row(headings, "th")), el("tbody", {}, rows.map((cells) => row(cells, "td"))));
}

// SVG text, cut to a width. A cut is marked, and the whole is its tooltip.
const ruler = document.createElement("canvas").getContext("2d");
function label(words, x, y, width, { size = 12, bold = false, ...more } = {}) {
  ruler.font = `${bold ? "bold " : ""}${size}px sans-serif`;
  const letters = [...words];
  let shown = words;
  while (letters.length && ruler.measureText(shown).width > width) {
    letters.length = Math.min(letters.length - 1, width);
    shown = letters.join("") + "…";
  }
  const font = { "font-size": size, "font-weight": bold && "bold" };
  return shape("text", { x, y, ...font, ...more }, shown, shown !== words && shape("title", {}, words));
}

function paragraph(words, x, y, width) {
  ruler.font = "12px sans-serif";
  const lines = [""];
  for (const word of words.split(" ")) {
    if (ruler.measureText(lines.at(-1) + word).width > width - 8) lines.push("");
    lines[lines.length - 1] += word + " ";
  }
  return lines.map((line, index) => label(line, x, y + 16 * index, width, { class: "faint" }));
}

const drawing = (width, height, attributes, ...children) =>
  shape("svg", { viewBox: `0 0 ${width} ${height}`, "font-family": "sans-serif", ...attributes }, children);

// A view's figure over its caption. It shrinks to the window, but only as far as its text stays legible.
function figure(width, height, name, caption, ...children) {
  const lines = paragraph(caption, 8, height + 22, width - 16);
  const style = `max-width: ${1.15 * width}px; min-width: ${0.78 * width}px`;
  const full = height + 16 * lines.length + 16;
  const paper = shape("rect", { class: "paper", width, height: full });
  return drawing(width, full, { id: "figure", role: "group", "aria-label": name, style }, paper, children, lines);
}

const picture = (number, x, y, width, height = width, more = {}) =>
  shape("image", { href: data.pictures[number], x, y, width, height, ...more });

// The part of a square tile that the input fills, in units of `columns` by `rows`.
function framed(side, columns, rows) {
  const [x, y, width, height] = data.frame.map((share) => share * side);
  return `${at(x, y)} scale(${width / columns} ${height / rows})`;
}

// A word's examples, three by two: crops, or whole inputs with the field outlined.
function examples(layer, word, width) {
  const found = data.layers[layer].words[word];
  if (!state().whole || !hasWholes(found)) return picture(found.sheet, 0, 0, width, (width * 2) / 3);
  const side = width / 3 - 1;
  return found.examples.map(([index, left, top, right, bottom], place) => {
    const box = { x: left, y: top, width: right - left, height: bottom - top, transform: framed(side, 1, 1) };
    const transform = at((place % 3) * (side + 1), Math.floor(place / 3) * (side + 1));
    const outlines = ["field-edge", "field"].map((kind) => shape("rect", { class: kind, ...box }));
    return shape("g", { transform }, picture(data.wholes[index], 0, 0, side), outlines);
  });
}
const hasWholes = (word) => word.examples.every(([index]) => index in data.wholes);

// A mistaken input, dimmed but for the cells where a word occurs.
let clips = 0;
function marked(mistake, layer, word, side) {
  const where = mistake.where[`${layer}.${word}`];
  if (!where) return picture(mistake.picture, 0, 0, side);
  const [rows, columns] = data.layers[layer].grid;
  let d = "";
  for (let i = 0; i < where.runs.length; i += 3) {
    const [row, column, length] = where.runs.slice(i, i + 3);
    d += `M${column} ${row}h${length}v1h${-length}z`;
  }
  const cells = { d, transform: framed(side, columns, rows) };
  const id = `clip${clips++}`;
  return [
    shape("clipPath", { id }, shape("path", cells)),
    picture(mistake.picture, 0, 0, side),
    shape("rect", { class: "shade", width: side, height: side }),
    shape("path", { class: "cells", ...cells }),
    picture(mistake.picture, 0, 0, side, side, { "clip-path": `url(#${id})` }),
  ];
}
