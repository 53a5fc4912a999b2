// The card on which a reviewer answers one input, and its keys.
// A desk does the work: {current(), decide(label), skip(), undo(), trace(entry), similar?()}.

// Where every class is a digit, the key 7 answers "7" and not the seventh choice.
const digitClasses = data.classes.every((name) => /^\d$/.test(name));

// A longer text stands beside the classes, not above them.
const LONG_TEXT = 400;

const choicesOf = (entry) => entry.choices ?? [...new Set([entry.class, entry.second])].map((label) => ({ class: label }));

function keyOf(label, labels) {
  if (!digitClasses) return String(labels.indexOf(label) + 1);
  return label === UNKNOWN ? "n" : nameOf(label);
}

/** The keys that answer with a class: a digit for each of `labels()`, and those for any other. */
function classKeys(labels, title, decide) {
  const byDigit = (key) => {
    const label = digitClasses ? data.classes.indexOf(key) : (labels()[key - 1] ?? -1);
    if (label !== -1) decide(label);
  };
  return [
    { keys: [..."0123456789"], shown: [digitClasses ? "0–9" : "1–9"], text: digitClasses ? "Answer with that digit" : "Take one of the listed classes", run: byDigit },
    { keys: ["c"], text: "Find any class by typing", run: () => pickClass(title(), decide) },
    { keys: ["n"], text: "None of these: it belongs to no class", run: () => decide(UNKNOWN) },
  ];
}

function classButton(label, labels, text, decide) {
  return action(keyOf(label, labels), text, () => decide(label), digitClasses ? "button.choose.digit" : "button.choose");
}

function choiceButton(entry, label, desk) {
  const labels = choicesOf(entry).map((choice) => choice.class);
  const reason = (text, key) => h("span.reason", text, " ", h("kbd", { ariaHidden: "true" }, key));
  const text = h("span.says", chip(label, rolesOf(entry)),
    label === entry.class && reason("Model's answer", "Enter"),
    label === entry.second && reason("Second opinion", "a"));
  return classButton(label, labels, text, desk.decide);
}

/** The likeliest classes beside their most telling training rows, then the rest of the short list. */
function choiceList(entry, desk) {
  const [choices, roles] = [choicesOf(entry), rolesOf(entry)];
  const examples = ({ rows, far }) => h(far ? "div.far" : "div",
    far && h("p.quiet", "No training row of this class is near the input.", rows.length && " These only show the class:"),
    rows.length && h("div.examples", rows.map((number) => tile((entry.pool ?? data.rows)[number], roles, entry, ""))));
  const [shown, others] = [choices.filter(({ rows }) => rows), choices.filter(({ rows }) => !rows)];
  return h("div.choices",
    shown.length && h("div.choice.head", h("b", "Which class is it?", digitClasses && h("span.keys", " Type it.")), h("span", "The most similar training rows of that class")),
    shown.map((choice) => h("div.choice", choiceButton(entry, choice.class, desk), examples(choice))),
    others.length && h("div.buttons.others", shown.length && h("span.quiet", "Less likely:"), others.map((choice) => choiceButton(entry, choice.class, desk))));
}

const problemNote = (entry) => h("p.note.problem", h("b", "This input could not be judged. "), entry.problem);

function theInput(entry) {
  if (!hasSample(entry)) return h("p.subject.quiet", "This page has no copy of the input. Look it up by its id.");
  const whole = wholeSample(entry);
  if (entry.image) return h("button.subject", { onclick: () => enlarge(entry), title: "Enlarge (z)", ariaLabel: "Enlarge the image" }, whole);
  return h("div.subject", whole);
}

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
  fill(target,
    h("div.heading", heading),
    entry.problem && problemNote(entry),
    h(entry.text?.length > LONG_TEXT ? "div.work.long" : "div.work", theInput(entry), choiceList(entry, desk)),
    further,
    h("section.layers", { ariaLabel: "Layer by layer", hidden: true }),
    h("div.actions.buttons",
      action("c", "Another class", () => pickClass(`The class of input #${entry.id}`, desk.decide)),
      action("n", "None of these", () => desk.decide(UNKNOWN)),
      action("s", "Skip", desk.skip),
      action("u", "Undo", desk.undo),
      h("span.gap"),
      desk.similar && action("g", ["Similar", h("span.spare", " items")], desk.similar),
      entry.audio ? action("p", "Play", playInput, "button.spare") : hasSample(entry) && action("z", "Enlarge", () => enlarge(entry), "button.spare"),
      action("e", "Layers", () => toggleLayers(desk), "button.toggle-layers")));
  showLayers(desk, Boolean(tab.layers));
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
  const labels = () => choicesOf(desk.current()).map((choice) => choice.class);
  const onItem = [
    { keys: ["Enter"], text: "Confirm the model's answer", run: () => !desk.current().problem && desk.decide(desk.current().class) },
    { keys: ["a"], text: "Take the second opinion", run: () => !desk.current().problem && desk.decide(desk.current().second) },
    ...classKeys(labels, () => `The class of input #${desk.current().id}`, desk.decide),
    { keys: ["s"], text: "Skip: leave it unanswered", run: desk.skip },
    ...(desk.similar ? [{ keys: ["g"], text: "See and answer similar items together", run: desk.similar }] : []),
    { keys: ["e"], text: "Show or hide the evidence layer by layer", run: () => toggleLayers(desk) },
    { keys: ["z"], text: "Enlarge the input", run: () => enlarge(desk.current()) },
    { keys: ["p"], text: "Play the input, if it is a sound", run: playInput },
  ];
  return [
    ...onItem.map((binding) => ({ ...binding, run: (key) => desk.current() && binding.run(key) })),
    { keys: ["u"], text: "Undo your last answer or skip", run: desk.undo },
  ];
}
