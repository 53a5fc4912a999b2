// The classes: their guidance, reviewers' proposals, and a lead's additions, renames and merges.

const LONGEST_GUIDANCE = 200;

const sameName = (one, other) => wordsOf(one).join(" ") === wordsOf(other).join(" ");
const classCalled = (name) => data.classes.findIndex((other) => sameName(name, other));

/** What the class search offers below the classes: the colleagues' proposals, and what was `typed`. */
function newClassOptions(typed, choose) {
  const proposed = state.news.proposals.map(({ name }) => name).filter((name) => hasWords(name, typed));
  const isNew = typed && typed.length <= LONGEST_NAME && ![...proposed, nameOf(UNKNOWN)].some((name) => sameName(name, typed));
  return [...proposed, ...(isNew ? [typed] : [])].filter((name) => classCalled(name) < 0).map((name) => data.lead
    ? { text: `+ Add the class “${name}”…`, run: () => addClass(name, choose) }
    : { text: [`+ Propose the class “${name}”`, h("small.guidance", "It counts as “none of these” until a lead adds the class.")], run: () => choose(UNKNOWN, name) });
}

function classFields(name = "", line = "") {
  const inputs = [
    nameInput(name),
    h("input", { value: line, maxLength: LONGEST_GUIDANCE, autocomplete: "off", placeholder: "When to choose it, in one line" }),
  ];
  return { fields: [field("Name", inputs[0]), field("Guidance for reviewers", inputs[1])], values: () => ({ name: inputs[0].value, guidance: inputs[1].value }) };
}

/** Returns the index of the class, which may have been there already. */
async function makeClass(values) {
  const { number } = await ask("classes/add", values);
  if (!(await takeUpClasses())) throw new Error("The class is there, but others have been merged meanwhile. Close this, and try again.");
  return labelOf(number);
}

const LEARNT_LATER = "Reviewers can answer with it at once. The detector knows it after the next “learn”.";

function addClass(name, then) {
  const { fields, values } = classFields(name);
  formDialog("Add a class", "class-form", [fields, h("p.quiet", LEARNT_LATER)], "Add the class", async () => {
    const label = await makeClass(values());
    return () => (then ? then(label) : notify(`“${nameOf(label)}” is a class now.`));
  });
}

/** Makes a class of a group or a proposal, and gives it to all the ticked items in the same step. */
async function classFrom(wanted) {
  if (!state.reviewer) return askName(() => classFrom(wanted));
  const { fields, values } = classFields(wanted.proposal);
  const [body, effect] = [h("div.stack", h("p", "Looking for its items…")), h("p.quiet", { role: "status" })];
  let members;
  const box = formDialog("Make a class of these items", "together", [h("div.pair-fields", fields), body, effect], "Make the class", async () => {
    const [chosen, label] = [members.chosen(), await makeClass(values())];
    return () => chosen.length && takeStep("ruling", chosen, { label, bulk: true });
  });
  function describe() {
    const [count, known] = [counted(members?.chosen().length ?? 0, "item"), classCalled(values().name)];
    effect.textContent = known < 0 ? LEARNT_LATER : `“${nameOf(known)}” is a class already, so no new one is made.`;
    box.button.textContent = known < 0 ? `Add the class, and answer ${count}` : `Answer ${count} with it`;
  }
  box.oninput = describe;
  box.button.disabled = true;
  try {
    const items = await ask("candidates", { ...seat(), ...wanted });
    members = tickable(items, true, describe);
    layOutFor(items);
    fill(body, items.length ? [h("div.buttons", members.button, h("span.quiet", "Untick those that do not belong.")), members.grid] : h("p", "All of its items have a class by now."));
    box.keys = items.length ? members.keys : [];
    describe();
    // An Enter that was pressed before the items had arrived is not about them.
    setTimeout(() => (box.button.disabled = false), PAUSE_MS);
  } catch (error) {
    fill(body, h("p", error.message));
  }
}

function editClass(label) {
  const { fields, values } = classFields(nameOf(label), data.guidance[label]);
  const hint = h("p.quiet", "A new name also applies to the training rows and to all earlier answers.");
  formDialog(`The class “${nameOf(label)}”`, "class-form", [fields, hint], "Save", async () => {
    await ask("classes/edit", { label, ...values() });
    return takeUpClasses;
  });
}

function mergeClass(label) {
  pickClass(`Merge “${nameOf(label)}” into`, (into) => {
    const rows = state.classRows?.[label];
    const effects = [
      h("p", rows === undefined ? "The training rows" : `The ${counted(rows, "training row")}`, " and all answers of ", chip(label), " become ", chip(into, [into]), data.hasModel ? ", and so does the model's answer." : "."),
      h("p", h("b", "This cannot be undone.")),
    ];
    formDialog("Merge these classes?", "class-form", effects, "Merge them", async () => {
      await ask("classes/merge", { label, into, confirmed: true });
      return takeUpClasses;
    });
  }, { without: [label, UNKNOWN] });
}

function declineProposal({ name, count }) {
  formDialog(`Decline “${name}”?`, "class-form", h("p", `Its ${counted(count, "item")} keep${count === 1 ? "s" : ""} the answer “none of these”.`), "Decline it", async () => {
    await ask("classes/decline", { name });
    return fetchNews;
  });
}

const acceptProposal = ({ name }) => classFrom({ proposal: name });

function drawClasses() {
  const [{ proposals }, typed] = [state.news, $("class-search").value];
  const labels = matchingClasses(typed).filter((label) => label !== UNKNOWN);
  const proposalRow = (proposal) => listRow("named.proposed", `proposal ${proposal.name}`, proposal,
    h("p", h("b", h("bdi", proposal.name)), " ", h("span.badge.unlike", "Proposed")),
    h("p.quiet", `For ${counted(proposal.count, "item")}, by ${proposal.reviewers.join(", ")}`),
    data.lead && h("div.buttons.ways", action("Enter", "See and add…", () => acceptProposal(proposal)), action("d", "Decline…", () => declineProposal(proposal))));
  const classRow = (label) => listRow("named", numberOf(label), label,
    h("p", h("b", breakable(nameOf(label))), state.classRows && h("small", ` ${counted(state.classRows[label] ?? 0, "training row")}`)),
    data.guidance[label] ? h("p", { dir: "auto" }, data.guidance[label]) : h("p.quiet", "No guidance yet"),
    data.lead && h("div.buttons.ways", action("Enter", "Edit…", () => editClass(label)), action("m", "Merge…", () => mergeClass(label), "button.one-class")));
  const shown = proposals.filter(({ name }) => hasWords(name, typed));
  redrawRows($("class-list"), [shown, typed, state.classRows], () =>
    shown.length + labels.length ? [shown.map(proposalRow), labels.map(classRow)] : h("li.note", "No class has those words in its name."));
}

function startClasses() {
  $("class-search").oninput = () => update();
  leadTo($("class-list"), $("class-search"));
  $("class-search").after(action("+", "Add a class…", () => addClass($("class-search").value.trim()), "button.primary.for-leads.one-class"));
}

/** Runs `ofClass` or `ofProposal`, whichever the marked row is. */
const onClassRow = (ofClass, ofProposal) => onMarked($("class-list"), (subject) => (subject.name ? ofProposal : ofClass)?.(subject));

const classesView = {
  open() {
    update();
    fetchNews();
    sync();
  },
  draw: drawClasses,
  refresh: async () => data.lead && update({ classRows: await ask("classes/rows") }),
  get keys() {
    const forLeads = [
      { keys: ["+"], text: "Add a class", run: () => addClass($("class-search").value.trim()), oneClass: true },
      { keys: ["Enter"], text: `Edit the marked class${editor.oneClass ? ", or see a proposal's items" : ""}`, run: onClassRow(editClass, acceptProposal) },
      { keys: ["m"], text: "Merge the marked class into another", run: onClassRow(mergeClass), oneClass: true },
      { keys: ["d"], text: "Decline the marked proposal", run: onClassRow(undefined, declineProposal), oneClass: true },
      undoKey,
    ];
    return [{ keys: ["/"], text: "Search", run: () => $("class-search").select() }, ...moveKeys($("class-list")), ...(data.lead ? forLeads : [])];
  },
};
