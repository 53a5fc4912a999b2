// Several similar items, seen and answered together. The server never puts a spot check among them.

function member(item) {
  const box = h("input", { type: "checkbox", ariaLabel: `Input ${item.id}`, item });
  return h("div.tile.member",
    h("label.neighbour", h("span.tick", box, h("span", `#${item.id}`)), sample(item), h("span.quiet", "model: ", breakable(nameOf(item.class)))),
    playButton(item),
    hasSample(item) && !item.audio && h("button.zoom", { onclick: () => enlarge(item), ariaLabel: `Enlarge ${item.id}`, title: "Enlarge (z)" }, "⤢"));
}

function groupForm(box, { items, labels, more }, subject) {
  const grid = h("div.members", items.map(member));
  const boxes = [...grid.querySelectorAll("input")];
  const chosen = () => boxes.filter((input) => input.checked).map((input) => input.item);
  const [offered, roles] = subject ? [subject.choices.map((choice) => choice.class), rolesOf(subject)] : [labels, []];
  const status = h("b", { role: "status" });
  const count = () => (status.textContent = chosen().length ? `Answer the ${counted(chosen().length, "ticked item")} with:` : "Tick those of one class, then choose it:");
  const title = () => `The class of ${counted(chosen().length, "ticked item")}`;

  function decide(label) {
    if (!chosen().length) return (status.textContent = "Nothing is ticked yet. Tick the items first:");
    act(chosen(), label, true);
    box.close();
  }
  function tickAll() {
    const all = chosen().length < boxes.length;
    for (const input of boxes) input.checked = all;
    count();
  }
  const move = (step) => boxes[Math.max(0, Math.min(boxes.length - 1, boxes.indexOf(document.activeElement) + step))].focus();
  const columns = () => getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  box.keys = [
    ...classKeys(() => offered, title, decide),
    { keys: ["a"], run: tickAll },
    { keys: ["z"], run: () => document.activeElement.item && enlarge(document.activeElement.item) },
    { keys: ["ArrowRight", "j"], run: () => move(1), repeats: true },
    { keys: ["ArrowLeft", "k"], run: () => move(-1), repeats: true },
    { keys: ["ArrowDown"], run: () => move(columns()), repeats: true },
    { keys: ["ArrowUp"], run: () => move(-columns()), repeats: true },
  ];
  grid.onchange = count;
  count();
  return [
    subject && h("div.reminder", sample(subject), h("span.quiet", `The items most like #${subject.id} come first. You answer that one by itself afterwards.`)),
    h("div.buttons", action("a", "Tick all or none", tickAll),
      h("span.quiet", more && `These are ${items.length} of the group. Open it again for the other ${thousands(more)}. `, h("span.keys", "Arrows move, and Space ticks."))),
    grid,
    status,
    h("div.buttons",
      offered.map((label) => classButton(label, offered, chip(label, roles), decide)),
      action("c", "Another class", () => pickClass(title(), decide)),
      action("n", "None of these", () => decide(UNKNOWN))),
  ];
}

/** `wanted` is {like: record} or {records}. `subject` is the item that they are like. */
async function answerTogether(wanted, subject) {
  if (!reviewer) return askName(() => answerTogether(wanted, subject));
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
  } catch (error) {
    fill(body, h("p", error.message));
  }
}
