// The editor for the entities of a text. Keys and buttons act on the entry's `chosen` place, which
// may be an entity. It moves and grows by words, or else by letters.

const [START, END] = [0, 1];
const CONTEXT = 30;
const NO_TEXT = "This page has no copy of the text, so its entities cannot be marked here. Answer it in a sheet or in Python.";

const stepsOf = (entry) => passageOf(entry).steps[tab.byLetters ? "letters" : "words"];
const chosenEntity = (entry) => draftOf(entry).find((part) => same(part.slice(0, 2), entry.chosen));
const mention = (part, entry) => (entry?.text === undefined ? `${part[0]} to ${part[1]}` : passageOf(entry).slice(part));
const quoted = (part, entry) => ["“", h("bdi", mention(part, entry)), "”"];

function choosePlace(entry, place) {
  if (place) entry.chosen = place.slice(0, 2);
  entry.onedit();
}

/** Makes `place` an entity of this type, in place of all that it overlaps. Without a type it only removes those. */
function setEntity(entry, place, kind) {
  if (!place) return;
  entry.chosen = place.slice(0, 2);
  edit(entry, [...draftOf(entry).filter((part) => !overlap(part, place)), ...(kind === undefined ? [] : [[...entry.chosen, kind]])]);
}

/** An entity is chosen as a whole. */
const chooseAround = (entry, step) => choosePlace(entry, step && (draftOf(entry).find((part) => overlap(part, step)) ?? step));

const chooseStepAt = (entry, place) => chooseAround(entry, stepsOf(entry).find((step) => step[END] > place[START]));

function moveChoice(entry, forwards) {
  const [start, end] = entry.chosen;
  chooseAround(entry, forwards ? stepsOf(entry).find((step) => step[END] > end) : stepsOf(entry).findLast((step) => step[START] < start));
}

function moveEdge(entry, edge, forwards) {
  const [edges, entity] = [stepsOf(entry).map((step) => step[edge]), chosenEntity(entry)];
  const moved = entry.chosen.with(edge, forwards ? edges.find((at) => at > entry.chosen[edge]) : edges.findLast((at) => at < entry.chosen[edge]));
  if (!(moved[START] < moved[END])) return;
  if (entity) setEntity(entry, moved, entity[2]);
  else choosePlace(entry, moved);
}

function nextEntity(entry, forwards) {
  const [parts, [start]] = [draftOf(entry), entry.chosen];
  choosePlace(entry, forwards ? (parts.find((part) => part[START] > start) ?? parts[0]) : (parts.findLast((part) => part[START] < start) ?? parts.at(-1)));
}

function nextDoubt(entry) {
  entry.doubtAt = ((entry.doubtAt ?? 0) + 1) % (entry.doubts?.length || 1);
  choosePlace(entry, entry.doubts?.[entry.doubtAt]?.part);
}

/** Dragging over one entity gives it new ends. */
function chooseDragged(entry, dragged) {
  const steps = stepsOf(entry).filter((step) => overlap(step, dragged));
  if (!steps.length) return;
  const place = [steps[0][START], steps.at(-1)[END]];
  const touched = draftOf(entry).filter((part) => overlap(part, place));
  if (touched.length === 1) setEntity(entry, place, touched[0][2]);
  else choosePlace(entry, place);
}

function searchType(desk) {
  const entry = desk.current();
  if (!entry?.chosen) return searchNothing();
  return pickClass(`The type of “${mention(entry.chosen, entry)}”`, (kind) => setEntity(entry, entry.chosen, kind), { without: [UNKNOWN] });
}

function searchWords(desk) {
  const entry = desk.current();
  if (!entry?.chosen) return searchNothing();
  const passage = passageOf(entry);
  const option = ([start, end]) => ({
    text: h("span", { dir: "auto" }, passage.slice([Math.max(0, start - CONTEXT), start]), h("b", passage.slice([start, end])), passage.slice([end, end + CONTEXT])),
    run: () => choosePlace(entry, [start, end]),
  });
  return pickOption("Find words in the text", "Words", "Type the words of an entity", (typed) => {
    const matches = passage.find(typed, MATCHES_SHOWN).map(option);
    return { matches, note: typed && (matches.length ? "Enter chooses the marked place." : "The text has no such words.") };
  });
}

function toggleLetters(entry) {
  remember({ byLetters: !tab.byLetters });
  entry.onedit();
}

/** The text in pieces, none of which crosses the edge of a mark. The types' names come from the style, and so are no part of it. */
function markedText(entry) {
  const [passage, entities, doubts] = [passageOf(entry), draftOf(entry), (entry.doubts ?? []).map(({ part }) => part)];
  const places = [[0, passage.length], ...entities, ...doubts, entry.chosen ?? [0, 0]];
  const cuts = [...new Set(places.flatMap(([start, end]) => [start, end]))].sort((a, b) => a - b);
  const text = new DocumentFragment();
  let [next, mark] = [0, undefined];
  for (const place of cuts.slice(1).map((end, at) => [cuts[at], end])) {
    const piece = h("span", passage.slice(place));
    piece.classList.toggle("doubted", doubts.some((part) => covers(part, place)));
    piece.classList.toggle("chosen", Boolean(entry.chosen && covers(entry.chosen, place)));
    if (entities[next]?.[START] === place[START]) {
      text.append((mark = typeColoured(h("mark", { entity: entities[next] }), entities[next][2])));
      mark.dataset.type = nameOf(entities[next][2]);
    }
    (mark ?? text).append(piece);
    if (entities[next]?.[END] === place[END]) [next, mark] = [next + 1, undefined];
  }
  return text;
}

/** Neighbouring types are far apart on the colour wheel. */
const typeColoured = (element, kind) => Object.assign(element, { style: `--hue: ${(235 + 137.5 * kind) % 360}` });

function textBox(entry, desk) {
  const box = h("div.passage", { dir: "auto", tabIndex: 0, role: "group", ariaLabel: `The text of ${entry.id}, with its entities` });
  function onRelease(event) {
    const [dragged, { target, detail }] = [selectedIn(box), event];
    // A click on the name of an entity's type is one on that entity.
    const pointed = () => target.entity ?? pointedIn(box, event);
    // The second half of a double click selects a word, which is no wish to resize.
    if (detail > 1) getSelection().removeAllRanges();
    else if (dragged) chooseDragged(entry, dragged);
    else if (box.contains(target) && target !== box) chooseStepAt(entry, pointed());
  }
  if (desk) box.onmousedown = ({ button }) => button || addEventListener("mouseup", onRelease, { once: true });
  box.draw = () => {
    const { scrollTop } = box;
    fill(box, markedText(entry)).scrollTop = scrollTop;
    // Only the box scrolls, since the page may be in a notebook.
    requestAnimationFrame(() => {
      const top = box.querySelector(".chosen")?.offsetTop;
      if (top < box.scrollTop || top > box.scrollTop + box.clientHeight - 30) box.scrollTop = top - box.clientHeight / 2;
    });
  };
  return box;
}

function spanTools(entry, desk) {
  const tool = (key, text, run, ariaLabel) => Object.assign(keyButton(key, text, run), { ariaLabel });
  const group = (name, ...tools) => h("span.tool-group", { role: "group", ariaLabel: name }, h("span.quiet", { ariaHidden: "true" }, name), tools);
  const edge = (name, which) => group(name,
    tool(null, "−", () => moveEdge(entry, which, which === START), `Shorten it at its ${name.toLowerCase()}`),
    tool(null, "+", () => moveEdge(entry, which, which === END), `Lengthen it at its ${name.toLowerCase()}`));
  const types = data.classes.slice(0, DIGITS).map((name, kind) =>
    Object.assign(typeColoured(tool(String(kind + 1), name, () => setEntity(entry, entry.chosen, kind)), kind), { className: "type", title: data.guidance?.[kind] ?? "" }));
  const [said, letters] = [h("p.draft", { role: "status" }), tool("l", "By letters", () => toggleLetters(entry))];
  const tools = h("div.stack.tools", said,
    h("div.buttons", types, data.classes.length > DIGITS && tool("c", "Another type", () => searchType(desk)), tool("x", "No entity", () => setEntity(entry, entry.chosen))),
    h("div.buttons.moves",
      group("Move", tool(null, "‹", () => moveChoice(entry, false), "Choose the previous word"), tool(null, "›", () => moveChoice(entry, true), "Choose the next word")),
      edge("Start", START), edge("End", END), letters, tool("f", "Find", () => searchWords(desk)), entry.doubts?.length && tool("d", "Next doubt", () => nextDoubt(entry))),
    h("p.keys", "Click or drag in the text, or move with ", h("kbd", "←"), " ", h("kbd", "→"), ". With ", h("kbd", "Shift"), " those move the end, and ", h("kbd", ","), " ", h("kbd", "."), " the start."));
  tools.draw = () => {
    const kind = chosenEntity(entry)?.[2];
    const verdict = kind === undefined ? " is no entity." : [" is ", h("b", nameOf(kind)), "."];
    fill(said, quoted(entry.chosen, entry), verdict, h("span.quiet", ` Entities in all: ${thousands(draftOf(entry).length)}.`), guidance(kind));
    types.forEach((button, at) => (button.ariaPressed = String(at === kind)));
    letters.ariaPressed = String(Boolean(tab.byLetters));
  };
  return tools;
}

function spanForm(entry, desk) {
  if (entry.text === undefined) return h("div.stack", h("p.note", NO_TEXT), h("p", spanEditor.chip(entry.class)));
  entry.chosen ??= (entry.doubts?.[0]?.part ?? stepsOf(entry)[0])?.slice(0, 2);
  const [box, tools] = [textBox(entry, desk), desk && entry.chosen && spanTools(entry, desk)];
  const drawn = [box, tools].filter(Boolean);
  function control({ part, likelihood }) {
    const toggle = () => setEntity(entry, part, holds(draftOf(entry), part) ? undefined : part[2]);
    drawn.push(partSwitch(entry, part, false, ["Is ", quoted(part, entry), ` ${nameOf(part[2])}?`], toggle, likelihood));
    return Object.assign(drawn.at(-1), { disabled: !desk });
  }
  const doubts = doubtList(entry, "Look at these places first", [(part) => `As ${nameOf(part[2])}`, () => "As something else"], control);
  follow(entry, desk, () => drawn.forEach((element) => element.draw()));
  return besideInput(entry, h("div.stack.marking", box, tools), doubts);
}

function spanKeys(desk) {
  const onText = (run) => withItem(desk, (entry, key) => entry.chosen && run(entry, key));
  const isForwards = (key) => key.endsWith("Right") === [...document.querySelectorAll(".passage")].at(-1).matches(":dir(ltr)");
  const retype = (entry, key) => key <= data.classes.length && setEntity(entry, entry.chosen, key - 1);
  return [
    ...draftKeys(desk, "entities"),
    { keys: [..."123456789"], shown: ["1–9"], text: "Give the chosen words one of the listed types", run: onText(retype), answers: true },
    { keys: ["c"], text: "Find any type by typing", run: () => searchType(desk) },
    { keys: ["x", "0", "Delete", "Backspace"], shown: ["x"], text: "Make the chosen words no entity", run: onText((entry) => setEntity(entry, entry.chosen)), answers: true },
    { keys: ["ArrowLeft", "ArrowRight"], shown: ["←", "→"], text: "Choose the word beside it", run: onText((entry, key) => moveChoice(entry, isForwards(key))), repeats: true },
    { keys: ["Shift+ArrowLeft", "Shift+ArrowRight"], shown: ["Shift ←", "Shift →"], text: "Move its end", run: onText((entry, key) => moveEdge(entry, END, isForwards(key))), repeats: true },
    { keys: [",", "."], text: "Move its start back or forwards", run: onText((entry, key) => moveEdge(entry, START, key === ".")), repeats: true },
    { keys: ["l"], text: "Move by letters, or by words again", run: onText(toggleLetters) },
    { keys: ["d"], text: "Choose the next doubtful place", run: onText(nextDoubt) },
    { keys: ["b", "n"], text: "Choose the previous or the next entity", run: onText((entry, key) => nextEntity(entry, key === "n")), repeats: true },
    { keys: ["f"], text: "Find words in the text by typing", run: () => searchWords(desk) },
  ];
}

// A training row is a word, and its label is a tag as files spell it: O, B-PER or I-PER.
const wordTagName = (tag) => (tag === "O" ? "no entity" : `${tag.slice(2)}${tag.startsWith("I") ? ", continued" : ""}`);

function pickWordTag(row, choose) {
  const tags = ["O", ...data.spellings.flatMap((name) => [`B-${name}`, `I-${name}`])];
  pickOption(`New label for training row #${row.id}`, "Label", "Type any part of a name", (typed) => {
    const found = tags.filter((tag) => hasWords(wordTagName(tag), typed));
    return { matches: found.map((tag) => ({ text: wordTagName(tag), run: () => choose(tag) })), note: "“Continued” is for the later words of an entity." };
  });
}

const spanEditor = {
  name(label, entry) {
    if (label === UNKNOWN) return "not judged";
    if (!entry) return label.length === 1 ? "1 entity" : `${thousands(label.length)} entities`;
    return label.map((part) => `${mention(part, entry)} (${nameOf(part[2])})`).join(", ") || "no entity";
  },
  chip: (label, roles = [], entry = undefined) => partChips(label, roles, "no entity", (part) => [h("bdi", mention(part, entry)), " ", h("small", nameOf(part[2]))]),
  spelling: (label) => (label === UNKNOWN ? "" : JSON.stringify(label.map(([start, end, kind]) => [start, end, spelling(kind)]))),
  rows: {
    name: wordTagName,
    chip: (tag, roles = []) => h(`span.chip.role${roles.indexOf(tag)}`, wordTagName(tag)),
    spelling: (tag) => tag,
    pick: pickWordTag,
  },
  form: spanForm,
  buttons: (desk) => desk.current().text !== undefined && draftButtons(desk),
  keys: (desk) => spanKeys({ ...desk, current: () => (desk.current()?.text === undefined ? undefined : desk.current()) }),
};
