// From the address to the view, and the keys.

const VIEWS = new Map(
  Object.entries({ overview, class: classView, mistakes: mistakeList, mistake: mistakeView, words: wordList, about }),
);
const TABS = { overview: "Classes", mistakes: "Mistakes", words: "Words", about: "About" };
const main = document.querySelector("main");
const scroller = () => document.getElementById("stage") ?? main;
const scrolls = new Map(); // so that going back leads to the same place in a view
const place = (parts) => ["view", "class", "mistake", "layer"].map((key) => parts[key]).join();
let before = {};

function show() {
  const now = state();
  const focused = document.activeElement?.dataset?.key;
  scrolls.set(place(before), [scroller().scrollLeft, scroller().scrollTop]);
  try {
    main.replaceChildren(VIEWS.get(now.view ?? "overview")());
  } catch (error) {
    // An address can be typed, or come from another atlas's page.
    console.warn(error);
    main.replaceChildren(missing("This page has no such view. The link may belong to another file."));
  }
  scroller().scrollTo(...(scrolls.get(place(now)) ?? [0, 0]));
  const tab = { class: "overview", mistake: "mistakes" }[now.view] ?? now.view ?? "overview";
  const tabLink = ([view, name]) =>
    el("a", { href: elsewhere({ view }), "aria-current": view === tab && "page" }, name);
  document.querySelector("nav").replaceChildren(...Object.entries(TABS).map(tabLink));
  document.title = `${main.querySelector("h1").textContent} · ${data.title}`;

  // Focus follows the reader into the details, back out of them, or stays on the control that was used.
  const keyed = (key) => [...main.querySelectorAll("[data-key]")].find((element) => element.dataset.key === key);
  const [selected, earlier] = [now, before].map(({ word, edge, side = 0 }) =>
    word ? `word ${side} ${word}` : edge && `edge ${side} ${edge}`,
  );
  const opened = selected && selected !== earlier && !focused?.startsWith("cluster");
  const target = opened ? document.getElementById("details") : (keyed(focused) ?? keyed(earlier));
  (target ?? main).focus({ preventScroll: true });
  before = now;
}

// In a notebook's frame a bare fragment would lead to the notebook's own address.
document.addEventListener("click", (event) => {
  const href = event.target.closest("a")?.getAttribute("href");
  if (!href?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(href);
});

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// The nearest card of the figure that lies in a direction: in the same row, or in another one.
function nextCard(card, [x, y]) {
  const origin = card.getBoundingClientRect();
  const offsets = [...document.querySelectorAll("#figure .card")].map((other) => {
    const { left, width, bottom } = other.getBoundingClientRect();
    return {
      other,
      dx: left + width / 2 - origin.left - origin.width / 2,
      dy: Math.round((bottom - origin.bottom) / 20),
    };
  });
  const ahead = offsets.filter(({ dx, dy }) => (x ? dy === 0 && dx * x > 0 : dy * y > 0));
  return ahead.sort((a, b) => Math.abs(a.dy) - Math.abs(b.dy) || Math.abs(a.dx) - Math.abs(b.dx))[0]?.other;
}

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape" && Object.keys(NO_PANEL).some((part) => state()[part])) go(changed(NO_PANEL));
  const search = event.key === "/" && document.querySelector("input[type=search]");
  const card = event.key in ARROWS && event.target.closest("#figure .card");
  const entry = event.key in ARROWS && event.target === main && document.querySelector("#figure .card");
  const target = search || entry || (card && nextCard(card, ARROWS[event.key]));
  if (target && target !== event.target) {
    event.preventDefault();
    target.focus();
  }
});

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

filled(document.querySelector("header"), {}, [
  el("b", {}, `pyig · ${data.title}`),
  el("nav"),
  el("button", { click: switchTheme }, "Light / dark"),
]);
addEventListener("hashchange", show);
show();
