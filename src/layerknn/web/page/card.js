// The card on which a reviewer answers one input, and its keys.
// A desk does the work: {current(), decide(label), skip(), undo(), trace(entry), similar?(), further?}.
// `further` gives the class search more options, as `pickClass` describes.

// Where every class is a digit, the key 7 answers "7" and not the seventh choice.
const digitClasses = () => data.classes.every((name) => /^\d$/.test(name));

// A longer text stands beside the classes, not above them.
const LONG_TEXT = 400;

const choicesOf = (entry) => entry.choices ?? [...new Set([entry.class, entry.second])].map((label) => ({ class: label }));

function keyOf(label, labels) {
  if (!digitClasses()) return String(labels.indexOf(label) + 1);
  return label === UNKNOWN ? "n" : nameOf(label);
}

/** Opens the class search for the item that is on the desk now. */
function searchClass(desk, title) {
  if (desk.current()) return pickClass(title(), desk.decide, { further: desk.further });
  // It opens all the same, since what is typed next would otherwise run as keys.
  return pickClass("No input was on the screen, so this answers nothing", () => {});
}

/** Runs a key only if there is an item. */
const withItem = (desk, run) => (key) => (desk.current() ? run(desk.current(), key) : ignoreKey());

/** The keys that answer with a class: a digit for each choice, and those for any other. */
function classKeys(desk, title) {
  const byDigit = (entry, key) => {
    const label = digitClasses() ? data.classes.indexOf(key) : (choicesOf(entry)[key - 1]?.class ?? -1);
    if (label !== -1) desk.decide(label);
  };
  const [shown, text] = digitClasses() ? ["0–9", "Answer with that digit"] : ["1–9", "Take one of the listed classes"];
  return [
    { keys: [..."0123456789"], shown: [shown], text, run: withItem(desk, byDigit), answers: true },
    { keys: ["c"], text: "Find any class by typing", run: () => searchClass(desk, title) },
    { keys: ["n"], text: "None of these: it belongs to no class", run: withItem(desk, () => desk.decide(UNKNOWN)), answers: true },
  ];
}

/** Those, and the keys that take the model's answer and the second opinion. */
function answerKeys(desk, title) {
  const take = (which) => withItem(desk, (entry) => !entry.problem && entry[which] !== undefined && desk.decide(entry[which]));
  return [
    { keys: ["Enter"], text: `Confirm the ${data.answer.toLowerCase()}`, run: take("class"), answers: true },
    { keys: ["a"], text: data.hasModel && "Take the second opinion", run: take("second"), answers: true },
    ...classKeys(desk, title),
  ];
}

const otherAnswers = (desk, title) => [
  action("c", "Another class", () => searchClass(desk, title)),
  action("n", "None of these", () => desk.decide(UNKNOWN)),
];

function choiceButton(entry, label, desk) {
  const labels = choicesOf(entry).map((choice) => choice.class);
  const reason = (text, key) => h("span.reason", text, " ", h("kbd", { ariaHidden: "true" }, key));
  const text = h("span.says", chip(label, rolesOf(entry)),
    label === entry.class && reason(data.answer, "Enter"),
    label === entry.second && data.hasModel && reason("Second opinion", "a"),
    guidance(label));
  return action(keyOf(label, labels), text, () => desk.decide(label), digitClasses() ? "button.choose.digit" : "button.choose");
}

/** The likeliest classes beside their most telling training rows, then the rest of the short list. */
function choiceList(entry, desk) {
  const [choices, roles] = [choicesOf(entry), rolesOf(entry)];
  const examples = ({ rows, far }) => h(far ? "div.far" : "div",
    far && h("p.quiet", "No training row of this class is near the input.", rows.length && " These only show the class:"),
    rows.length && h("div.examples", rows.map((number) => tile((entry.pool ?? data.rows)[number], roles, entry, ""))));
  const [shown, others] = [choices.filter(({ rows }) => rows), choices.filter(({ rows }) => !rows)];
  return h("div.choices",
    shown.length && h("div.choice.head", h("b", "Which class is it?", digitClasses() && h("span.keys", " Type it.")), h("span", "The most similar training rows of that class")),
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

const inputAndChoices = (entry, desk) => h(entry.text?.length > LONG_TEXT ? "div.work.long" : "div.work", theInput(entry), choiceList(entry, desk));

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
    inputAndChoices(entry, desk),
    further,
    h("section.layers", { ariaLabel: "Layer by layer", hidden: true }),
    h("div.actions.buttons",
      otherAnswers(desk, () => `The class of input #${entry.id}`),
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
  const onItem = [
    { keys: ["s"], text: "Skip: leave it unanswered", run: desk.skip, answers: true },
    ...(desk.similar ? [{ keys: ["g"], text: "See and answer similar items together", run: desk.similar }] : []),
    { keys: ["e"], text: "Show or hide the evidence layer by layer", run: () => toggleLayers(desk) },
    { keys: ["z"], text: "Enlarge the input", run: enlarge },
    { keys: ["p"], text: "Play the input, if it is a sound", run: playInput },
  ];
  return [
    ...answerKeys(desk, () => `The class of input #${desk.current().id}`),
    ...onItem.map((binding) => ({ ...binding, run: withItem(desk, binding.run) })),
    { keys: ["u"], text: "Undo your last answer or skip", run: desk.undo },
  ];
}
