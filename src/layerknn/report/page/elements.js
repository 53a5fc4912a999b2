// What every view shares. Users' texts only ever become text nodes and attribute values.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const embedded = document.body.classList.contains("embedded");

/** An element such as h("p.quiet", {title: "..."}, "text", child). Falsy children are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...children.flat().filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const thousands = (count) => count.toLocaleString("en");

/** Rounding never claims certainty. */
function percent(share) {
  if (share > 0.999) return ">99.9%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

function meter(share) {
  return h("span.meter", h("span", { style: `width: ${100 * share}%` }));
}

/** A class name that may break after its underscores. */
function className(label) {
  return data.classes[label].split(/(?<=_)/).flatMap((part) => [part, h("wbr")]);
}

/** A class on the colour of its role. `roles` lists the classes that have a colour. */
function chip(label, roles) {
  return h(`span.chip.role${roles.indexOf(label)}`, { title: data.classes[label] }, className(label));
}

function features(entry) {
  return entry.numbers.split(" ").map((value, index) => [data.features?.[index], value]);
}

/** The image, text or feature row of an input or a training row, if the report has it. */
function sample(entry) {
  if (entry.image) return h("img.sample", { src: entry.image, alt: `Image ${entry.id}` });
  if (entry.text !== undefined) return h("span.sample.text", { dir: "auto" }, entry.text);
  if (entry.numbers === undefined) return null;
  const values = features(entry).map(([name, value]) => [name && h("i", `${name} `), `${value}  `]);
  return h("span.sample.text.numbers", values.flat());
}

const shown = [...data.queue.slice(0, 1), ...data.rows.slice(0, 1)];
if (shown.some((entry) => entry.image)) document.body.classList.add("images");
else if (shown.some(sample)) document.body.classList.add("texts");

function verdicts(entry) {
  const [passed, review] = data.budgeted ? ["Accepted", "Review"] : ["Likely right", "Likely wrong"];
  return [
    entry.review ? h("span.badge.review", `! ${review}`) : h("span.badge.passed", `✓ ${passed}`),
    entry.unlike && h("span.badge.unlike", "◆ Unlike training data"),
  ];
}

const isWrong = (entry) => entry.truth !== undefined && entry.truth !== entry.class;
