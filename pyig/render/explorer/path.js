// A mistake's path through the dense layers, from the input down. One junction at a time opens into its sub-clusters.

const STEP = { width: 200, height: 104, gap: 10, between: 44, left: 130, mean: 60 };

function pathFigure(mistake) {
  const { junctions, flaw, sentence } = mistake.path;
  const opened = Number(state().junction ?? -1);
  const column = (place) => STEP.left + place * (STEP.width + STEP.gap);
  const parts = [];
  let y = 4;
  let from = column(0) + STEP.width / 2;

  // Adds a row under an arrow from the last one, and the path goes on through the card at `own`.
  function row(name, cards, own, flawed) {
    const to = column(own) + STEP.width / 2;
    if (parts.length) {
      const d = `M${from} ${y}c0 24 ${to - from} 10 ${to - from} ${STEP.between - 2}m-5 -8l5 8l5 -8`;
      parts.push(shape("path", { class: flawed ? "step flaw" : "step", d }));
      if (flawed) parts.push(label("✕ flawed decision", 4, y + 28, 160, { size: 14, bold: true, class: "flaw" }));
      y += STEP.between;
    }
    parts.push(label(name, 4, y + STEP.height / 2, STEP.left - 12, { size: 14, bold: true }));
    parts.push(cards.map((card, place) => shape("g", { transform: at(column(place), y) }, card)));
    y += STEP.height;
    from = to;
  }

  row("input", [picture(mistake.picture, (STEP.width - STEP.height) / 2, 0, STEP.height)], 0, false);
  junctions.forEach((junction, depth) => {
    const { layer, clusters, branches } = junction;
    const cards = clusters.map((cluster) => clusterCard(cluster, junction, depth, depth === opened));
    row(
      data.layers[layer].name,
      cards,
      clusters.findIndex(([word]) => word === junction.state),
      flaw === depth,
    );
    if (depth !== opened) return;
    const next = junctions[depth + 1]?.state ?? mistake.prediction;
    const inside = branches.map((branch) => branchCard(branch, layer, branch[0] === next));
    row(
      `inside ${junction.state}`,
      inside,
      branches.findIndex(([to]) => to === next),
      false,
    );
  });
  const answer = stepCard({ href: classAddress(mistake.prediction) }, true, data.names[mistake.prediction], [
    label(`${percent(mistake.confidence)} sure`, MARGIN, 46, STEP.width),
    label(`true class: ${data.names[mistake.label]}`, MARGIN, 66, STEP.width - 2 * MARGIN),
  ]);
  row("prediction", [answer], 0, flaw === junctions.length);
  const key =
    "A cluster shows its mean input, typical members and classes. The path runs through the cards with a thick " +
    "frame. Open one for its sub-clusters: the members that go on to the same next cluster.";
  return figure(column(4), y + 4, "Path", `${sentence} ${key}`, parts);
}

function stepCard(attributes, own, title, contents) {
  const frame = shape("rect", { width: STEP.width, height: STEP.height, rx: 5 });
  const heading = label(title, MARGIN, 17, STEP.width - 2 * MARGIN, { size: 13, bold: true });
  return shape(
    "a",
    { ...attributes, class: `card ${attributes.class ?? ""}${own ? " own" : ""}` },
    frame,
    heading,
    contents,
  );
}

const mixLine = (mix) => label(mixText(mix), MARGIN, STEP.height - 6, STEP.width - 2 * MARGIN);

function clusterCard([word, mean], { layer, state: ownWord }, depth, isOpen) {
  const own = word === ownWord;
  const found = data.layers[layer].words[word];
  const opening = { ...NO_PANEL, word: `${layer}.${word}`, junction: isOpen ? null : depth };
  const attributes = {
    href: own ? changed(opening) : wordAddress(layer, word),
    class: own ? "junction" : "cluster",
    "data-key": `cluster ${layer}.${word}`,
    "aria-expanded": own && String(isOpen),
  };
  const action = own ? (isOpen ? " ▾ close" : " ▸ open") : "";
  return stepCard(attributes, own, `${wordName(layer, word)} · ${percent(found.frequency)}${action}`, [
    picture(mean, MARGIN, 24, STEP.mean),
    shape("g", { transform: at(STEP.mean + 3 * MARGIN, 24) }, examples(layer, word, 1.5 * STEP.mean)),
    mixLine(found.mix),
  ]);
}

function branchCard([to, probability, mix, mean], layer, own) {
  const href = layer + 1 === TOP ? classAddress(to) : wordAddress(layer + 1, to);
  return stepCard({ href, class: "branch", "data-key": `branch ${to}` }, own, `to ${wordName(layer + 1, to)}`, [
    picture(mean, MARGIN, 24, STEP.mean),
    label(`${percent(probability)} of members`, STEP.mean + 3 * MARGIN, 58, 120, { size: 13, class: "accent" }),
    mixLine(mix),
  ]);
}
