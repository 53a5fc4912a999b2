// What the editors of tags and of entities share. The reviewer edits a draft, which begins as the
// prediction, and confirms it as a whole. An entry's `doubts` are its most doubtful parts, each with
// the training rows that speak `for` and `against` it.

const PARTS_SHOWN = 12;

const partsOf = (label) => (Array.isArray(label) ? label : []);
const holds = (label, part) => partsOf(label).some((other) => same(other, part));
const draftOf = (entry) => entry.draft ?? partsOf(entry.class);

function edit(entry, parts) {
  const sorted = parts.toSorted(byPlace);
  if (!same(sorted, draftOf(entry))) (entry.earlier ??= []).push(draftOf(entry));
  entry.draft = sorted;
  entry.onedit?.();
}

/** Takes back the entry's last edit, if it has one. */
function revert(entry) {
  if (!entry?.earlier?.length) return false;
  entry.draft = entry.earlier.pop();
  entry.onedit?.();
  return true;
}

/** Calls `draw` now and after every edit. */
function follow(entry, desk, draw) {
  entry.onedit = () => (draw(), desk?.edited?.());
  draw();
}

function confirmDraft(entry, desk) {
  entry.earlier = [];
  desk.decide(draftOf(entry));
}

const takeSecond = (entry) => Array.isArray(entry.second) && edit(entry, entry.second);

const draftButtons = (desk) => [
  action("Enter", "Confirm", () => confirmDraft(desk.current(), desk), "button.primary"),
  Array.isArray(desk.current().second) && action("a", "Second opinion", () => takeSecond(desk.current())),
];

/** Nothing is predicted for an input that could not be judged, so a habitual Enter must not pass for an answer. */
const onEnter = (desk) => withItem(desk, (entry) => (entry.problem && !entry.draft ? ignoreKey() : confirmDraft(entry, desk)));

const draftKeys = (desk, what) => [
  { keys: ["Enter"], text: `Confirm the ${what} as they are shown`, run: onEnter(desk), answers: true },
  { keys: ["a"], text: `Show the second opinion's ${what}`, run: withItem(desk, takeSecond), answers: true },
];

/** A label as a chip for each part. Those that all `roles` share are grey, and the first to be left out. */
function partChips(label, roles, nothing, content) {
  if (label === UNKNOWN) return h("span.chip.role-1", "not judged");
  const role = roles.findIndex((other) => same(other, label));
  const isShared = (part) => roles.length > 1 && roles.every((other) => holds(other, part));
  const roleOf = (part) => (isShared(part) ? -1 : role < 0 ? roles.findIndex((other) => holds(other, part)) : role);
  const ordered = label.length > PARTS_SHOWN ? label.toSorted((a, b) => isShared(a) - isShared(b)) : label;
  return h("span.chips",
    ordered.slice(0, PARTS_SHOWN).map((part) => [h(`span.chip.role${roleOf(part)}`, content(part)), " "]),
    label.length > PARTS_SHOWN && h("small", `and ${thousands(label.length - PARTS_SHOWN)} more`),
    !label.length && h(`span.chip.nothing.role${role}`, nothing));
}

/** A button that puts `part` into the draft or takes it out. Its `draw()` shows which holds. */
function partSwitch(entry, part, key, name, toggle, likelihood) {
  const said = (label) => (holds(label, part) ? "yes" : "no");
  const opinions = Array.isArray(entry.class) && `Model: ${said(entry.class)}. Second opinion: ${said(entry.second)}.`;
  const text = h("span.says", h("b", name), opinions && h("span.reason", likelihood !== undefined && h("b", `${percent(likelihood)} likely. `), opinions), guidance(part[2]));
  const button = keyButton(key, [h("span.box", { ariaHidden: "true" }), text], toggle, "button.choose.switch");
  button.draw = () => (button.ariaPressed = String(holds(draftOf(entry), part)));
  return button;
}

/** The doubts, each as `control(doubt, place)` beside the training rows for and against it. */
function doubtList(entry, title, [withIt, withoutIt], control) {
  const examples = (rows, heading, far) => h(far ? "div.side.far" : "div.side", { role: "group", ariaLabel: heading },
    h("p.quiet", far && rows.length ? `${heading}, but not similar` : heading),
    rows.length ? h("div.examples", rows.map((number) => exampleTile((entry.pool ?? data.rows)[number], entry))) : h("p.quiet.none", "None is near this input."));
  return entry.doubts?.length && h("div.choices",
    h("div.choice.head", h("b", title), h("span", "The most similar training rows")),
    entry.doubts.map((doubt, at) => h("div.choice.doubt-row", control(doubt, at),
      h("div.sides", examples(doubt.for, withIt(doubt.part), doubt.far), examples(doubt.against, withoutIt(doubt.part))))));
}

const exampleTile = (row, entry) => tile(row, [], entry, "", !row.removed && editor.rows.chip(row.label, []));

/** Opens `editor.form` for `entry` in a dialog's `body`, and calls `decide` with the answer. */
function formIn(box, body, entry, title, decide, further) {
  const place = { current: () => entry, decide: (...given) => (box.finish(), decide(...given)), further };
  box.keys = [...editor.keys(place, title), { keys: ["z"], run: () => enlarge(entry) }, { keys: ["u"], run: () => revert(entry) }];
  box.hasWork = () => entry.earlier?.length;
  body.append(editor.form(entry, place), h("div.buttons", editor.buttons(place, title)));
  Object.assign(body, { tabIndex: -1 }).focus({ preventScroll: true });
  // Enter may have opened it, and also confirms.
  hush();
}
