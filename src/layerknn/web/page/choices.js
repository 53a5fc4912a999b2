// The editor for inputs that have one class: a short list of choices, of which one key takes any.

// Where every class is a digit, the key 7 answers "7" and not the seventh choice.
const digitClasses = () => editor.oneClass && data.classes.every((name) => /^\d$/.test(name));

const choicesOf = (entry) => entry.choices ?? [...new Set([entry.class, entry.second])].map((label) => ({ class: label }));

function keyOf(label, labels) {
  if (!digitClasses()) return String(labels.indexOf(label) + 1);
  return label === UNKNOWN ? "n" : nameOf(label);
}

/** Opens the class search for the item that is on the desk now. */
function searchClass(desk, title) {
  return desk.current() ? pickClass(title(), desk.decide, { further: desk.further }) : searchNothing();
}

/** The keys that answer with a class: a digit for each choice, and those for any other. */
function classKeys(desk, title) {
  const byDigit = (entry, key) => {
    const label = digitClasses() ? data.classes.indexOf(key) : (choicesOf(entry)[key - 1]?.class ?? -1);
    if (label !== -1) desk.decide(label);
  };
  const [shown, text] = digitClasses() ? ["0–9", "Answer with that digit"] : ["1–9", editor.oneClass ? "Take one of the listed classes" : "Take one of the answers"];
  return [
    { keys: [..."0123456789"], shown: [shown], text, run: withItem(desk, byDigit), answers: true },
    { keys: ["c"], text: "Find any class by typing", run: () => searchClass(desk, title), oneClass: true },
    { keys: ["n"], text: "None of these: it belongs to no class", run: withItem(desk, () => desk.decide(UNKNOWN)), answers: true, oneClass: true },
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

const otherAnswers = (desk, title) => editor.oneClass && [
  action("c", "Another class", () => searchClass(desk, title)),
  action("n", "None of these", () => desk.decide(UNKNOWN)),
];

function choiceButton(entry, label, desk) {
  const labels = choicesOf(entry).map((choice) => choice.class);
  const reason = (text, key) => h("span.reason", text, " ", h("kbd", { ariaHidden: "true" }, key));
  const text = h("span.says", editor.chip(label, rolesOf(entry), entry),
    label === entry.class && reason(data.answer, "Enter"),
    label === entry.second && data.hasModel && reason("Second opinion", "a"),
    editor.oneClass && guidance(label));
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

const classWords = { name: nameOf, chip, spelling };

const classEditor = {
  ...classWords,
  rows: { ...classWords, pick: (row, choose) => pickClass(`New label for training row #${row.id}`, choose) },
  form: (entry, desk) => besideInput(entry, theInput(entry), choiceList(entry, desk)),
  buttons: otherAnswers,
  keys: answerKeys,
  oneClass: true,
};
