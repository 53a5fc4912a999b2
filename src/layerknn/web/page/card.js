// The card on which a reviewer answers one input, and its keys.
// A desk does the work: {current(), decide(label), skip(), undo(), trace(entry), similar?(), edited?(), further?}.
// `further` gives the class search more options, as `pickClass` describes.

// A longer text stands beside the evidence, not above it.
const LONG_TEXT = 400;

/** Runs a key only if there is an item. */
const withItem = (desk, run) => (key) => (desk.current() ? run(desk.current(), key) : ignoreKey());

/** A search opens even without an item, since what is typed next would otherwise run as keys. */
const searchNothing = () => pickClass("No input was on the screen, so this answers nothing", () => {});

const problemNote = (entry) => h("p.note.problem", h("b", "This input could not be judged. "), entry.problem);

function theInput(entry) {
  if (!hasSample(entry)) return h("p.subject.quiet", "This page has no copy of the input. Look it up by its id.");
  const whole = wholeSample(entry);
  if (entry.image) return h("button.subject", { onclick: () => enlarge(entry), title: "Enlarge (z)", ariaLabel: "Enlarge the image" }, whole);
  return h("div.subject", whole);
}

const besideInput = (entry, input, evidence) => h(entry.text?.length > LONG_TEXT ? "div.work.long" : "div.work", input, evidence);

/** An edit of the item on the screen is undone before any step. */
const undoAt = (desk) => () => revert(desk.current()) || desk.undo();

/** Shows or hides the layer-by-layer view. It stays as it is for the items that follow. */
async function showLayers(desk, open) {
  const [entry, section] = [desk.current(), document.querySelector(".layers")];
  if (!entry || !section) return;
  remember({ layers: open });
  document.querySelector(".toggle-layers").ariaExpanded = String(open);
  section.hidden = !open;
  if (!open || section.children.length) return;
  try {
    fill(section, layerView(entry, await desk.trace(entry)));
  } catch (error) {
    fill(section, h("p.note", error.message));
  }
}

async function toggleLayers(desk) {
  await showLayers(desk, !tab.layers);
  document.querySelector(tab.layers ? ".layers" : ".heading")?.scrollIntoView({ block: "start" });
}

/** Draws `desk.current()` into `target`, between `heading` and any `further` facts. */
function drawCard(target, desk, heading, further) {
  const entry = desk.current();
  player.pause();
  newlyShown();
  fill(target,
    h("div.heading", heading),
    entry.problem && problemNote(entry),
    editor.form(entry, desk),
    further,
    h("section.layers", { ariaLabel: "Layer by layer", hidden: true }),
    h("div.actions.buttons",
      editor.buttons(desk, () => `The class of input #${entry.id}`),
      action("s", "Skip", desk.skip),
      action("u", "Undo", undoAt(desk)),
      h("span.gap"),
      desk.similar && action("g", ["Similar", h("span.spare", " items")], desk.similar, "button.one-class"),
      entry.audio ? action("p", "Play", playInput, "button.spare") : hasSample(entry) && action("z", "Enlarge", () => enlarge(entry), "button.spare"),
      action("e", "Layers", () => toggleLayers(desk), "button.toggle-layers.one-class")));
  showLayers(desk, Boolean(tab.layers && editor.oneClass));
  if (entry.audio && listening) playInput();
}

// Once a reviewer has played an input, the following ones play by themselves.
let listening = false;
document.addEventListener("play", ({ target }) => (listening ||= target.matches(".subject audio")), true);

function playInput() {
  const sound = document.querySelector(".subject audio");
  if (!sound?.checkVisibility()) return;
  sound.currentTime = 0;
  sound.play().catch(() => {}); // The next item has replaced it.
}

function cardKeys(desk) {
  const onItem = [
    { keys: ["s"], text: "Skip: leave it unanswered", run: desk.skip, answers: true },
    ...(desk.similar ? [{ keys: ["g"], text: "See and answer similar items together", run: desk.similar, oneClass: true }] : []),
    { keys: ["e"], text: "Show or hide the evidence layer by layer", run: () => toggleLayers(desk), oneClass: true },
    { keys: ["z"], text: "Enlarge the input", run: enlarge },
    { keys: ["p"], text: "Play the input, if it is a sound", run: playInput },
  ];
  return [
    ...editor.keys(desk, () => `The class of input #${desk.current().id}`),
    ...onItem.map((binding) => ({ ...binding, run: withItem(desk, binding.run) })),
    { keys: ["u"], text: editor.oneClass ? "Undo your last answer or skip" : "Undo your last edit, answer or skip", run: undoAt(desk) },
  ];
}
