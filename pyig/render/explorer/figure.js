// The parts of figures, in SVG: text, examples and marked inputs. And saving a figure.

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

// A view's figure over its caption. Unless it is to fit the window, it shrinks only as far as its text stays legible.
function figure(width, height, name, caption, ...children) {
  const lines = paragraph(caption, 8, height + 22, width - 16);
  const style = state().fit ? "width: 100%; height: 100%" : `max-width: ${1.1 * width}px; min-width: ${0.78 * width}px`;
  const full = height + 16 * lines.length + 16;
  const paper = shape("rect", { class: "paper", width, height: full });
  return drawing(width, full, { id: "figure", role: "group", "aria-label": name, style }, paper, children, lines);
}

const picture = (number, x, y, width, height = width, more = {}) =>
  pictured(shape("image", { x, y, width, height, ...more }), "href", number);

// The part of a square tile that the input fills, in units of `columns` by `rows`.
function framed(side, columns, rows) {
  const [x, y, width, height] = data.frame.map((share) => share * side);
  return `${at(x, y)} scale(${width / columns} ${height / rows})`;
}

// Yellow on black shows on any picture.
const outlined = (box) => ["field-edge", "field"].map((kind) => shape("rect", { class: kind, ...box }));

// A word's examples, three by two: crops, or whole inputs with the field outlined.
function examples(layer, word, width) {
  const found = data.layers[layer].words[word];
  if (!state().whole || !hasWholes(found)) return picture(found.sheet, 0, 0, width, (width * 2) / 3);
  const side = width / 3 - 1;
  return found.examples.map(([index, left, top, right, bottom], place) => {
    const box = { x: left, y: top, width: right - left, height: bottom - top, transform: framed(side, 1, 1) };
    const transform = at((place % 3) * (side + 1), Math.floor(place / 3) * (side + 1));
    return shape("g", { transform }, picture(data.wholes[index], 0, 0, side), outlined(box));
  });
}
const hasWholes = (word) => word.examples.every(([index]) => index in data.wholes);

// The word at each position of a layer in a mistaken input, row by row.
function wordMap(mistake, layer) {
  const bytes = Uint8Array.from(atob(mistake.maps[layer]), (letter) => letter.charCodeAt(0));
  const [rows, columns] = data.layers[layer].grid;
  return new { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array }[bytes.length / (rows * columns)](bytes.buffer);
}

// A mistaken input, dimmed but for the cells where a word occurs.
let clips = 0;
function marked(mistake, layer, word, side) {
  const [rows, columns] = data.layers[layer].grid;
  let d = "";
  wordMap(mistake, layer).forEach((found, place) => {
    if (found === word) d += `M${place % columns} ${Math.floor(place / columns)}h1v1h-1z`;
  });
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

// The copy is for other programs: it has its looks as attributes, PNG in place of WebP, and no links into this page.
const LOOKS = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "stroke-opacity", "vector-effect"];
async function saveFigure(title) {
  await loaded;
  const original = document.getElementById("figure");
  const copy = original.cloneNode(true);
  const twins = copy.querySelectorAll("*");
  original.querySelectorAll("*").forEach((element, index) => {
    if (element.matches("a")) twins[index].removeAttribute("href");
    if (!element.matches("rect, path, text")) return;
    const style = getComputedStyle(element);
    for (const name of LOOKS) twins[index].setAttribute(name, style.getPropertyValue(name));
  });
  for (const held of copy.querySelectorAll("image")) {
    const source = await asPng(held.getAttribute("href"));
    held.removeAttribute("href");
    held.setAttributeNS("http://www.w3.org/1999/xlink", "xlink:href", source);
  }
  copy.removeAttribute("style");
  filled(copy, { width: original.viewBox.baseVal.width, height: original.viewBox.baseVal.height }, []);
  // XML cannot hold control characters.
  const text = new XMLSerializer().serializeToString(copy).replace(/[\0-\x1f\ufffe\uffff]/g, " ");
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  el("a", { href, download: title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 80) + ".svg" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function asPng(src) {
  const bitmap = el("img", { src });
  await bitmap.decode();
  const canvas = el("canvas", { width: bitmap.naturalWidth, height: bitmap.naturalHeight });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas.toDataURL();
}
