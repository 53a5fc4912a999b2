// Switches between a page's views, keeps the place in each, and gives each its keys.
// A view may have `open()` and `keys`: a list of {keys, text, run, repeats}.

let views;
let view;

function show(wanted) {
  view = Object.hasOwn(views, wanted) ? wanted : Object.keys(views)[0];
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  // Otherwise Enter would follow the link again.
  if (document.activeElement.matches("nav a")) $(`${view}-view`).focus({ preventScroll: true });
  views[view].open?.();
  restoreScroll();
}

const restoreScroll = () => scrollTo(0, tab[`scroll ${view}`] ?? 0);

function showKeys() {
  const listed = [...(views[view].keys ?? []).filter(({ text }) => text), { keys: ["?"], text: "Show this list" }];
  const rows = listed.map(({ keys, shown, text }) => h("tr", h("td", text), h("td", (shown ?? keys).map((key) => [" ", h("kbd", key)]))));
  dialog("Keys", "help", h("table", h("tbody", rows)));
}

/** Whether the focused control needs this key itself. A closed list does not, or it would change unseen. */
function belongsToControl({ target, key }) {
  if (target.matches("input:not([type=checkbox]), textarea")) return true;
  if (target.matches("audio, .whole")) return /^(Arrow.*| |Home)$/.test(key);
  return ["Enter", " "].includes(key) && target.matches("a, button, input, select, summary");
}

function onKey(event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || belongsToControl(event)) return;
  const scope = [...document.querySelectorAll("dialog[open]")].at(-1) ?? views[view];
  // On a Cyrillic or Greek keyboard, a letter counts by its place.
  const typed = /^(?!\p{Script=Latin})\p{L}$/u.test(event.key) ? event.code.replace("Key", "") : event.key;
  const key = typed.length === 1 ? typed.toLowerCase() : typed;
  const binding = scope.keys?.find(({ keys }) => keys.includes(key));
  if (binding) {
    event.preventDefault();
    // A key that is held down must not answer one item after another.
    if (!event.repeat || binding.repeats) binding.run(key);
  } else if (key === "?" && scope === views[view]) {
    showKeys();
  }
}

function startViews(given) {
  views = given;
  history.scrollRestoration = "manual";
  document.onkeydown = onKey;
  // A control that kept the focus after a click would take the Enter that is meant to confirm.
  document.addEventListener("click", (event) => event.detail && event.target.closest("main button, header button")?.blur(), true);
  addEventListener("scroll", () => remember({ [`scroll ${view}`]: scrollY }));
  addEventListener("hashchange", () => show(location.hash.slice(1)));
  $("help")?.addEventListener("click", showKeys);
  show(location.hash.slice(1));
}
