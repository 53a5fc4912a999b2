// What every page shares. Users' texts only ever become text nodes and attribute values.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

/** An element such as h("p.quiet", {title: "..."}, "text", child). Falsy children are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  // Otherwise any button in a form would submit it.
  if (tag === "button") element.type = "button";
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const thousands = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${thousands(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Rounding never claims certainty. */
function percent(share) {
  if (share > 0.999) return ">99.9%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function meter(share) {
  return h("span.meter", h("span", { style: `width: ${100 * share}%` }));
}

/** A text as searches compare it: without case, accents and underscores. */
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase();
const wordsOf = (text) => folded(text).split(/\s+/).filter(Boolean);
const hasWords = (text, typed) => wordsOf(typed).every((word) => folded(text).includes(word));

/** A name that may break after its underscores, dots and slashes. */
const breakable = (name) => name.split(/(?<=[_./])/).map((part) => [part, h("wbr")]);

const UNKNOWN = data.unknown;
const nameOf = (label) => (label === UNKNOWN ? "none of these" : (data.classes[label] ?? String(label)));
const byName = (one, other) => nameOf(one).localeCompare(nameOf(other), "en", { numeric: true });

/** Whether two labels, or two parts of labels, are equal. */
const same = (one, other) => String(one) === String(other);
const distinct = (labels) => labels.filter((label, at) => label !== undefined && labels.findIndex((other) => same(other, label)) === at);

const byPlace = (one, other) => one[0] - other[0] || one[2] - other[2];

function renumbered(label, places) {
  if (!Array.isArray(label)) return places?.[label] ?? label;
  return label.map(([start, end, kind]) => [start, end, renumbered(kind, places)]).sort(byPlace);
}

/** What is stored for a label, and back. In the app its classes go by the journal's numbers, which outlast a merge. */
const numberOf = (label) => renumbered(label, data.numbers);
const labelOf = (stored) => renumbered(stored, data.indices);

const guidance = (label) => data.guidance?.[label] && h("small.guidance", { dir: "auto" }, data.guidance[label]);

/** A class on the colour of its role. `roles` lists the classes that have a colour. */
function chip(label, roles = []) {
  return h(`span.chip.role${roles.indexOf(label)}`, breakable(nameOf(label)));
}

/** A button that names its key, if it has one. */
function keyButton(key, text, onclick, selector = "button") {
  return h(selector, { onclick, ariaKeyShortcuts: key || null }, key && h("kbd", { ariaHidden: "true" }, key), text);
}

/** One that ignores the second half of a double click, which would act on the next item. */
const action = (key, text, run, selector) => keyButton(key, text, (event) => event.detail < 2 && run(), selector);

/** Opens a modal dialog. It may be given `keys`, as a view has, and `hasWork()`, which a click beside it would lose. */
function dialog(title, kind, ...children) {
  const box = h(`dialog.${kind}`, { ariaLabel: title },
    h("div", h("div.top", h("h2", title), action("Esc", "Close", () => box.close())), children));
  box.onpointerdown = (event) => event.target === box && !box.hasWork?.() && box.close();
  // The browser takes the focus from a closed dialog only with its next frame. Until then its field
  // would get the keys, and a second Enter in a search would answer the next item too.
  box.close = box.oncancel = box.onclose = () => {
    HTMLDialogElement.prototype.close.call(box);
    box.remove();
  };
  /** Closes it with its result. The key that did that may come twice. */
  box.finish = () => {
    box.close();
    hush();
  };
  document.body.append(box);
  box.showModal();
  return box;
}

/** Has everything that shows a stored choice show it anew. */
function refreshAll() {
  for (const element of document.querySelectorAll(".live")) element.refresh();
}

/** Fills `element` with `content()`, now and whenever a stored choice changes. */
function live(element, content) {
  element.classList.add("live");
  element.refresh = () => fill(element, content());
  return element.refresh();
}
