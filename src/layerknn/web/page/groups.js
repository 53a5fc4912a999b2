// Groups of similar items, seen and answered together, and the view that lists the unfamiliar ones.
// The server never puts a spot check among a group's open items.

function member(item, checked) {
  const box = h("input", { type: "checkbox", ariaLabel: `Input ${item.id}`, item, checked });
  const remark = item.open === false ? "answered: none of these" : item.class !== undefined && [data.hasModel ? "model: " : "suggested: ", breakable(nameOf(item.class))];
  return h("div.tile.member",
    h("label.neighbour", h("span.tick", box, h("span", `#${item.id}`)), sample(item), h("span.quiet", remark)),
    playButton(item),
    hasSample(item) && !item.audio && h("button.zoom", { onclick: () => enlarge(item), tabIndex: -1, ariaLabel: `Enlarge ${item.id}`, title: "Enlarge (z)" }, "⤢"));
}

/** Items to tick, as their `grid`, a `button` and the `keys` for it, and a function that gives the `chosen` ones. */
function tickable(items, checked, onchange) {
  const grid = h("div.members", { onchange }, items.map((item) => member(item, checked)));
  const boxes = [...grid.querySelectorAll("input")];
  const chosen = () => boxes.filter((input) => input.checked).map((input) => input.item);
  // Tab passes the whole grid in one step.
  const rove = (stop) => boxes.forEach((input) => (input.tabIndex = input === stop ? 0 : -1));
  grid.addEventListener("focusin", ({ target }) => target.item && rove(target));
  rove(boxes[0]);
  let before = [];

  /** Pressed again, it brings back the ticks from before. */
  function tickAll() {
    const all = chosen().length === boxes.length;
    if (!all) before = chosen();
    for (const input of boxes) input.checked = !all || before.includes(input.item);
    onchange();
  }
  const move = (step) => boxes[Math.max(0, Math.min(boxes.length - 1, boxes.indexOf(document.activeElement) + step))].focus();
  const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const keys = [
    { keys: ["t"], run: tickAll },
    { keys: ["z"], run: () => document.activeElement.item && enlarge(document.activeElement.item) },
    { keys: ["ArrowRight", "j"], run: () => move(1), repeats: true },
    { keys: ["ArrowLeft", "k"], run: () => move(-1), repeats: true },
    { keys: ["ArrowDown"], run: () => move(columns()), repeats: true },
    { keys: ["ArrowUp"], run: () => move(-columns()), repeats: true },
  ];
  const button = action("t", "Tick all, or take that back", tickAll);
  return { grid, keys, chosen, button: [button, h("span.keys", "Arrows move, and Space ticks.")] };
}

function commonest(labels) {
  const count = (label) => labels.filter((other) => other === label).length;
  return labels.toSorted((a, b) => count(b) - count(a))[0];
}

/** Enter and `a` mean what they do in the queue, for the `subject` or else for most of the items. */
function groupForm(box, { items, labels, more }, subject) {
  const judged = (subject ? [subject] : items).filter((item) => !item.problem);
  const usual = { class: commonest(judged.map((item) => item.class)), second: commonest(judged.map((item) => item.second)) };
  const listed = subject ? subject.choices.map((choice) => choice.class) : [...new Set([usual.class, usual.second, ...labels])];
  const entry = { ...usual, choices: listed.filter((label) => label !== undefined).map((label) => ({ class: label })) };
  const status = h("b", { role: "status" });
  const count = () => (status.textContent = chosen().length ? `Answer the ${counted(chosen().length, "ticked item")} with:` : "Tick those of one class, then choose it:");
  const { grid, keys, chosen, button } = tickable(items, false, count);
  const title = () => `The class of ${counted(chosen().length, "ticked item")}`;

  function decide(label, proposal) {
    if (!chosen().length) return (status.textContent = "Nothing is ticked yet. Tick the items first:");
    takeStep("answer", chosen(), { label, proposal, bulk: true });
    box.finish();
  }
  const place = { current: () => entry, decide, further: newClassOptions };
  box.keys = [...answerKeys(place, title), ...keys];
  box.hasWork = () => chosen().length > 0;
  count();
  return [
    subject && h("div.reminder", sample(subject), h("span.quiet", `The items most like #${subject.id} come first. You answer that one by itself afterwards.`)),
    h("div.buttons", button, more && h("span.quiet", `These are ${items.length} of the group. Open it again for the other ${thousands(more)}.`)),
    grid,
    status,
    h("div.buttons.others", entry.choices.map((choice) => choiceButton(entry, choice.class, place)), otherAnswers(place, title)),
  ];
}

/** `wanted` is {like: record} or {records}. `subject` is the item that they are like. */
async function answerTogether(wanted, subject) {
  if (!state.reviewer) return askName(() => answerTogether(wanted, subject));
  const body = h("div.stack", h("p", "Looking for them…"));
  const box = dialog(subject ? `Open items like #${subject.id}` : "Answer a group together", "together", body);
  const gathering = ask("gather", { ...seat(), ...wanted });
  // An empty group hands the unanswered ones back. If that fails, their lease runs out.
  const handBack = () => !document.querySelector(".together[open]") && ask("gather", seat());
  box.addEventListener("close", () => gathering.then(handBack).then(sync).catch(() => {}));
  try {
    const found = await gathering;
    fill(body, found.items.length ? groupForm(box, found, subject) : h("p", "No open item is left that can be answered together."));
    body.querySelector("input")?.focus();
    newlyShown();
  } catch (error) {
    fill(body, h("p", error.message));
  }
}

const openGroups = () => withStatus($("open-groups"), ({ groups }) => {
  layOutFor(groups.flatMap((group) => group.examples));
  const controls = ({ records }) => [
    Object.assign(h("span.group-action.buttons"), { records }),
    h("button.for-leads", { onclick: () => classFrom({ records }) }, "Make it a class…"),
  ];
  fill($("open-groups"), groups.length
    ? groups.map((group) => groupCard(group, controls(group)))
    : h("p.note", "There are none at the moment: no unusual number of unfamiliar inputs resemble one another."));
  return countGroups();
});

/** Gives each group its button, or says who has it, or that it is done. */
async function countGroups() {
  const places = [...document.querySelectorAll(".group-action")];
  if (topDialog() || !places.length) return;
  const counts = await ask("open", { holder: state.holder, groups: places.map(({ records }) => records) });
  for (const [at, place] of places.entries()) {
    const { open, free } = counts[at];
    redraw(place, counts[at], () => [
      !open && h("b.saved", "✓ None is left to answer together"),
      open > free && h("span.warning", `${thousands(open - free)} still to do, and in another tab at the moment`),
      free && h("button.primary", { onclick: () => answerTogether({ records: place.records }) }, `Answer ${thousands(free)} together`),
    ]);
  }
}

const groupsView = { open: openGroups, refresh: countGroups, keys: [undoKey], oneClass: true };
