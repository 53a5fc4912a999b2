// Switches between a page's views, keeps the place in each, and gives each its keys.
// A view may have `open()` and `keys`: a list of {keys, text, run, repeats, answers}.
//
// No key may act on what the reviewer has not seen. So a key that `answers` waits until the item has
// been on the screen for a glance. And keys that were meant for something else, such as a word typed
// when no search is open, make the page deaf to all keys until the typing pauses.

const GLANCE_MS = 250;
const PAUSE_MS = 700;

let views;
let view;
const hearing = { seenAt: 0, deafUntil: 0, timer: undefined };

function setHearing(changes) {
  const { seenAt, deafUntil } = Object.assign(hearing, changes);
  const now = performance.now();
  document.body.dataset.keys = now < deafUntil ? "deaf" : now < seenAt ? "waiting" : "ready";
  if (now >= deafUntil) document.querySelector(".ignored")?.remove();
  clearTimeout(hearing.timer);
  if (now < Math.max(seenAt, deafUntil)) hearing.timer = setTimeout(setHearing, Math.max(seenAt, deafUntil) - now);
}

/** Says that something new to answer has just come onto the screen. */
const newlyShown = () => setHearing({ seenAt: performance.now() + GLANCE_MS });
/** Says that the keys which follow at once may be meant for what is gone. */
const hush = () => setHearing({ deafUntil: performance.now() + PAUSE_MS });

function ignoreKey() {
  hush();
  if (document.querySelector(".ignored")) return;
  (topDialog() ?? document.body).append(h("p.ignored", { role: "status" }, "That key was ignored. Keys work again after a short pause."));
}

const topDialog = () => [...document.querySelectorAll("dialog[open]")].at(-1);

function show(wanted) {
  view = Object.hasOwn(views, wanted) ? wanted : Object.keys(views)[0];
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  // Otherwise Enter would follow the link again, or a hidden search would keep the keys.
  if (document.activeElement.matches("nav a, main[hidden] *")) $(`${view}-view`).focus({ preventScroll: true });
  newlyShown();
  views[view].open?.();
  restoreScroll();
}

const restoreScroll = () => scrollTo(0, tab[`scroll ${view}`] ?? 0);

const viewKeys = [
  { keys: ["[", "]"], text: "Previous or next view", run: (key) => turnView(key === "]" ? 1 : -1) },
  { keys: ["?"], text: "Show this list", run: showKeys },
];

function turnView(step) {
  const links = [...document.querySelectorAll("nav a")].filter((link) => link.checkVisibility());
  links.at((links.findIndex((link) => link.ariaCurrent) + step) % links.length)?.click();
}

function showKeys() {
  const listed = [...(views[view].keys ?? []), ...viewKeys].filter(isOffered).filter(({ text }) => text);
  const rows = listed.map(({ keys, shown, text }) => h("tr", h("td", text), h("td", (shown ?? keys).map((key) => [" ", h("kbd", key)]))));
  dialog("Keys", "help", h("table", h("tbody", rows)));
}

/** Whether the focused control needs this key itself. A closed list does not, or it would change unseen. */
function belongsToControl({ target, key }) {
  if (target.matches("audio, .whole")) return /^(Arrow.*| |Home)$/.test(key);
  if (target.matches("[type=checkbox]")) return key === " ";
  return ["Enter", " "].includes(key) && target.matches("a, button, select, summary");
}

function onKey(event) {
  // AltGr, which some keyboards need for a bracket, arrives as Control with Alt.
  const command = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (event.defaultPrevented || command || event.target.matches("input:not([type=checkbox]), textarea, .searching select")) return;
  // On a Cyrillic or Greek keyboard, a letter counts by its place.
  const typed = /^(?!\p{Script=Latin})\p{L}$/u.test(event.key) ? event.code.replace("Key", "") : event.key;
  const key = typed.length === 1 ? typed.toLowerCase() : `${event.shiftKey && /Left|Right/.test(typed) ? "Shift+" : ""}${typed}`;
  const bindings = (topDialog() ? (topDialog().keys ?? []) : [...(views[view].keys ?? []), ...viewKeys]).filter(isOffered);
  const binding = belongsToControl(event) ? undefined : bindings.find(({ keys }) => keys.includes(key));
  const deaf = event.timeStamp < hearing.deafUntil && (event.key.length === 1 || key === "Enter");
  if (deaf || (binding?.answers && event.timeStamp < hearing.seenAt)) {
    event.preventDefault();
    ignoreKey();
  } else if (binding) {
    event.preventDefault();
    // A key that is held down must not answer one item after another.
    if (!event.repeat || binding.repeats) binding.run(key);
  } else if (/^\p{L}$/u.test(event.key)) {
    hush();
  }
}

function startViews(given) {
  views = given;
  history.scrollRestoration = "manual";
  document.onkeydown = onKey;
  // A control that kept the focus after a click would take the Enter that is meant to confirm.
  document.addEventListener("click", (event) => event.detail && event.target.closest("main button, header button, .case-card button")?.blur(), true);
  addEventListener("scroll", () => remember({ [`scroll ${view}`]: scrollY }));
  addEventListener("hashchange", () => {
    // The browser's Back button works under a dialog, whose item belongs to the view before.
    for (const box of document.querySelectorAll("dialog[open]")) box.finish();
    show(location.hash.slice(1));
  });
  $("help")?.addEventListener("click", showKeys);
  show(location.hash.slice(1));
}
