// Inference graphs: the class on top, and a row of words for each layer. Two stand side by side for comparison.
// A side is {graph, rank, target, title, subtitle}. The wire format of nodes and edges is in page.py.

const SHEET = 144,
  MARGIN = 6,
  GAP = 8,
  GUTTER = 26,
  HEADING = 46,
  BETWEEN = 50,
  APART = 24;
const CARD_HEIGHT = 20 + (SHEET * 2) / 3 + 22;
const rowTop = (layer) => HEADING + BETWEEN + (TOP - 1 - layer) * (CARD_HEIGHT + BETWEEN);

function graphFigure(sides, mistake) {
  // Beside one graph there is room to mark the input in each card.
  const inset = mistake && sides.length === 1 ? (SHEET * 2) / 3 + MARGIN : 0;
  const card = SHEET + inset + 2 * MARGIN;
  const shared = sharedWords(sides);
  let left = GUTTER;
  const drawn = sides.map((side, index) => {
    const rows = data.layers.map((_, layer) => side.graph.nodes.filter((node) => node[0] === layer));
    const width = Math.max(Math.max(...rows.map((row) => row.length)) * (card + GAP), sides.length > 1 ? 400 : 560);
    const layout = { index, rows, card, inset, width, shared, mistake };
    const group = shape("g", { class: "side", transform: at(left, 2) }, drawSide(side, layout));
    const rule = index > 0 && shape("path", { class: "rule", d: `M${left - APART / 2} 0V${rowTop(-1) - BETWEEN}` });
    left += width + APART;
    return [rule, group];
  });
  const names = data.layers.map(({ name }, layer) => {
    const transform = `${at(16, rowTop(layer) + CARD_HEIGHT / 2)} rotate(-90)`;
    return label(name, 0, 0, CARD_HEIGHT + 40, { size: 13, bold: true, "text-anchor": "middle", transform });
  });
  const name = sides.map((side) => side.title).join(" beside ");
  return figure(left - APART, rowTop(-1) - BETWEEN + 4, name, graphCaption(sides), names, drawn);
}

function sharedWords(sides) {
  const [first, second = []] = sides.map((side) => side.graph.nodes.map(([layer, word]) => `${layer}.${word}`));
  return new Set(first.filter((key) => second.includes(key)));
}

function graphCaption(sides) {
  const score =
    sides[0].rank === "effect"
      ? "its effect: the logits that it adds to the class, by the gradient. A thicker edge carries more of them."
      : "its score: its count in the fields of the words above, times its log-ratio there, in bits.";
  return (
    `A card shows a word's examples, its commonest classes and ${score} An edge is solid where the lower word is ` +
    "over twice as likely in the upper word's field as anywhere, dashed where it is likelier, and dotted otherwise." +
    (sides.length > 1 ? " A word in both graphs is labelled “shared”." : "")
  );
}

function drawSide(side, layout) {
  const { rows, card, width } = layout;
  const middle = (layer, word) => {
    if (layer === TOP) return width / 2;
    const column = rows[layer].findIndex((node) => node[1] === word);
    return width / 2 + (column - (rows[layer].length - 1) / 2) * (card + GAP);
  };
  const centred = { "text-anchor": "middle" };
  const heading = shape(
    "a",
    { href: classAddress(side.target), class: "card class", "aria-label": `Class ${data.names[side.target]}` },
    shape("rect", { x: width / 2 - 194, width: 388, height: HEADING, rx: 6 }),
    label(side.title, width / 2, 21, 376, { size: 16, bold: true, ...centred }),
    label(side.subtitle, width / 2, 38, 376, centred),
  );
  const cards = rows.map((row, layer) =>
    row.length
      ? row.map((node) => wordCard(node, middle(layer, node[1]) - card / 2, side.rank, layout))
      : label("No word here has a positive score.", width / 2, rowTop(layer) + CARD_HEIGHT / 2, width, centred),
  );
  return [heading, cards.reverse(), side.graph.edges.map((edge) => drawEdge(edge, side.graph, middle, layout))];
}

function wordCard([layer, word, score], x, rank, { index, card, inset, shared, mistake }) {
  const key = `${layer}.${word}`;
  const both = shared.has(key);
  const attributes = {
    href: wordAddress(layer, word, index),
    class: "card word" + (both ? " shared" : ""),
    transform: at(x, rowTop(layer)),
    "data-word": key,
    "data-key": `word ${index} ${key}`,
    "aria-current": state().word === key && "true",
    "aria-label": `${fullName(layer, word)}, ${rank} ${scoreText(rank, score)}${both ? ", shared" : ""}`,
  };
  return shape(
    "a",
    attributes,
    shape("rect", { width: card, height: CARD_HEIGHT, rx: 5 }),
    label(wordName(layer, word), MARGIN, 15, 90, { size: 13, bold: true }),
    label(scoreText(rank, score), card - MARGIN, 15, 56, { size: 13, class: "accent", "text-anchor": "end" }),
    inset > 0 && shape("g", { transform: at(MARGIN, 20) }, marked(mistake, layer, word, inset - MARGIN)),
    shape("g", { transform: at(MARGIN + inset, 20) }, examples(layer, word, SHEET)),
    label(mixText(data.layers[layer].words[word].mix), MARGIN, CARD_HEIGHT - 7, card - 2 * MARGIN - (both ? 48 : 0)),
    both && [
      shape("rect", { class: "badge", x: card - 51, y: CARD_HEIGHT - 19, width: 47, height: 15, rx: 3 }),
      label("shared", card - 27.5, CARD_HEIGHT - 7.5, 52, {
        size: 11,
        bold: true,
        class: "on-badge",
        "text-anchor": "middle",
      }),
    ],
  );
}

function drawEdge([layer, lower, upper, , ratio, effect], graph, middle, { index, width, card }) {
  const key = `${layer}.${lower}.${upper}`;
  const [below, above] = [middle(layer, lower), middle(layer + 1, upper)];
  // Edges fan out along each card's side, so that each can be pointed at.
  const lean = ((above - below) / width) * card * 0.55;
  const [x0, y0, x1, y1] = [below + lean, rowTop(layer), above - lean, rowTop(layer) - BETWEEN];
  const d = `M${x0} ${y0}C${x0} ${y0 - 18} ${x1} ${y1 + 18} ${x1} ${y1}`;
  const greatest = Math.max(...graph.edges.filter((edge) => edge[0] === layer).map((edge) => edge[5]));
  const thickness = effect > 0 ? 1 + (3.5 * effect) / greatest : 1.6;
  const name = `Edge from ${fullName(layer, lower)} to ${fullName(layer + 1, upper)}`;
  const attributes = {
    href: changed({ ...NO_PANEL, edge: key, side: index }),
    class: "edge",
    "data-edge": key,
    "data-key": `edge ${index} ${key}`,
    "aria-current": state().edge === key && Number(state().side ?? 0) === index && "true",
    "aria-label": name,
  };
  return shape(
    "a",
    attributes,
    shape("title", {}, name),
    shape("path", { class: "reach", d }),
    shape("path", { class: ratio > 1 ? "strong" : ratio > 0 ? "weak" : "contrary", d, "stroke-width": thickness }),
  );
}
