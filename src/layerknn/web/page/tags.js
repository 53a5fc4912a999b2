// The editor for inputs that have any number of tags.

const DIGITS = 9;

const tagPart = (kind) => [0, 0, kind];

/** The tags that have a switch, in the order of their keys. One that has been listed keeps its place. */
function listedTags(entry) {
  const parts = [...(entry.doubts ?? []).map(({ part }) => part), ...partsOf(entry.class), ...partsOf(entry.second)];
  const others = data.classes.length <= DIGITS ? data.classes.keys() : (entry.likeliest ?? []);
  const first = entry.listed ?? [...parts.map((part) => part[2]), ...others];
  return (entry.listed = [...new Set([...first, ...draftOf(entry).map((part) => part[2])])]);
}

function toggleTag(entry, kind) {
  const others = draftOf(entry).filter((part) => part[2] !== kind);
  edit(entry, others.length < draftOf(entry).length ? others : [...others, tagPart(kind)]);
}

function searchTag(desk) {
  const entry = desk.current();
  if (!entry) return searchNothing();
  const remark = (kind) => holds(draftOf(entry), tagPart(kind)) && h("small.guidance", "✓ It has this tag, so this removes it.");
  return pickClass(`Add or remove a tag of #${entry.id}`, (kind) => toggleTag(entry, kind), { without: [UNKNOWN], remark });
}

function tagForm(entry, desk) {
  const switches = [];
  function control(kind, at, likelihood) {
    const key = desk && at < DIGITS && String(at + 1);
    switches[at] = partSwitch(entry, tagPart(kind), key, breakable(nameOf(kind)), () => toggleTag(entry, kind), likelihood);
    return Object.assign(switches[at], { disabled: !desk });
  }
  const doubts = doubtList(entry, "Look at these tags first", [() => "With the tag", () => "Without it"], ({ part, likelihood }, at) => control(part[2], at, likelihood));
  const [answer, others] = [h("p.draft", { role: "status" }), h("div.buttons.others")];
  follow(entry, desk, () => {
    others.append(...listedTags(entry).flatMap((kind, at) => (switches[at] ? [] : control(kind, at))));
    for (const button of switches) button.draw();
    fill(answer, h("span.quiet", "Tags: "), tagEditor.chip(draftOf(entry), [draftOf(entry)]));
  });
  return besideInput(entry, theInput(entry), h("div.stack", desk && answer, doubts, desk && others));
}

function editRowTags(row, choose) {
  const [body, title] = [h("div.stack.detail"), `The tags of training row #${row.id}`];
  const likeliest = partsOf(row.suggested).map((part) => part[2]);
  const draft = pendingCorrections().find(({ id }) => id === row.id)?.label ?? row.label;
  formIn(dialog(title, "case-card", body), body, { ...row, draft, likeliest }, () => title, choose);
}

const tagWords = {
  name: (label) => (label === UNKNOWN ? "not judged" : label.map((part) => nameOf(part[2])).join(", ") || "no tag"),
  chip: (label, roles = []) => partChips(label, roles, "no tag", (part) => breakable(nameOf(part[2]))),
  spelling: (label) => (label === UNKNOWN ? "" : JSON.stringify(label.map((part) => spelling(part[2])))),
};

const tagEditor = {
  ...tagWords,
  rows: { ...tagWords, pick: editRowTags },
  form: tagForm,
  buttons: (desk) => [draftButtons(desk), action("c", "Another tag", () => searchTag(desk)), action("n", "No tag", () => edit(desk.current(), []))],
  keys: (desk) => [
    ...draftKeys(desk, "tags"),
    { keys: [..."123456789"], shown: ["1–9"], text: "Add or remove one of the listed tags", answers: true,
      run: withItem(desk, (entry, key) => key <= listedTags(entry).length && toggleTag(entry, listedTags(entry)[key - 1])) },
    { keys: ["c"], text: "Find any tag by typing, to add or remove it", run: () => searchTag(desk) },
    { keys: ["n"], text: "Remove all tags", run: withItem(desk, (entry) => edit(entry, [])), answers: true },
  ],
};
