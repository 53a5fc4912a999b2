// Answered items: the history, in which a past answer is found and changed, and the disputes that a lead settles.

const EVERYBODY = "*";

/** A lead's word replaces all answers. A reviewer's replaces their own, and disputes a colleague's. */
function changeAnswers(entries, label, proposal) {
  takeStep(data.lead ? "ruling" : "change", entries, { label, proposal });
  update({ ticked: [] });
}

const standingLabels = (entry) => distinct(entry.answers.filter(({ stands }) => stands).map(({ label }) => label));
const caseTitle = (entries) => `The class of ${entries.length > 1 ? counted(entries.length, "ticked item") : `input #${entries[0].id}`}`;

function answersOf(entry) {
  const line = ({ reviewer, label, time, stands }) => h(stands ? "li" : "li.replaced",
    editor.chip(label, stands ? standingLabels(entry) : [], entry), h("span.quiet", h("bdi", reviewer || "no name"), `, ${moment(time)}`, !stands && ", replaced"));
  return h("ul.given", entry.answers.map(line));
}

/** The label of a step with this item that has yet to reach the server. */
function unsentLabel({ record }) {
  const step = inOrder(state.outbox).map(([, waiting]) => waiting).findLast(({ records }) => records.includes(record));
  return step?.label === undefined ? undefined : labelOf(step.label);
}

function caseRow(entry, lead, verdict, buttons) {
  const unsent = unsentLabel(entry);
  return listRow("case", entry.record, entry,
    h("div.input", h("p.buttons", lead, h("b", h("bdi", `#${entry.id}`)), verdict, unsent !== undefined && h("b.warning", `✎ ${editor.name(unsent)}, not saved yet`)), sample(entry), playButton(entry)),
    answersOf(entry),
    h("div.buttons.ways", buttons));
}

/** The item as the queue shows it, with the training examples, beside the answers that it has. */
async function openCase(entry, done) {
  const body = h("div.stack.detail", h("p", "Fetching the examples…"));
  const box = dialog(`Input #${entry.id}`, "case-card", body);
  try {
    const labels = standingLabels(entry).filter((label) => editor.oneClass && label !== UNKNOWN).slice(0, 9);
    const card = await ask("card", { record: entry.record, labels });
    const standing = entry.answers.filter(({ stands }) => stands);
    card.draft = unsentLabel(entry) ?? (standing.find(({ reviewer }) => reviewer === state.reviewer) ?? standing.at(-1))?.label;
    function decide(label, proposal) {
      changeAnswers([entry], label, proposal);
      done?.();
    }
    layOutFor([card, ...card.pool]);
    formIn(box, fill(body, answersOf(entry)), card, () => caseTitle([entry]), decide, newClassOptions);
  } catch (error) {
    fill(body, h("p", error.message));
  }
}

/** Fetches anew those rows of `state[name]` that a step has changed. Each stays in its place. */
async function refreshCases(name) {
  const records = (state[name]?.cases ?? []).map(({ record }) => record).filter((record) => state.outdated.has(record));
  if (!records.length) return;
  const found = await ask("history", { ...seat(), records });
  for (const record of records) state.outdated.delete(record);
  const renewed = (entry) => (records.includes(entry.record) ? found.cases.filter(({ record }) => record === entry.record) : entry);
  if (state[name]) update({ [name]: { ...state[name], cases: state[name].cases.flatMap(renewed) } });
}

const joined = (cases, further) => [...cases, ...further.filter(({ record }) => !cases.some((entry) => entry.record === record))];
const caseSubjects = (cases) => cases?.map((entry) => [entry.record, entry.answers, entry.disputed, unsentLabel(entry)]);

function historyQuery() {
  const seconds = (id, time) => ($(id).value ? new Date(`${$(id).value}T${time}`) / 1000 : undefined);
  const [label, by] = [$("history-class").value, $("history-by").value];
  return {
    text: $("history-search").value,
    label: label ? labelOf(Number(label)) : undefined,
    by: by === EVERYBODY ? undefined : by.slice(1),
    since: seconds("history-since", "00:00"),
    until: seconds("history-until", "24:00"),
  };
}

async function fetchHistory(earlier) {
  try {
    const found = await ask("history", { ...seat(), ...historyQuery(), after: earlier?.after });
    if (earlier && earlier.after !== state.history?.after) return;
    const inList = document.activeElement === $("history-view") || $("history-list").contains(document.activeElement);
    layOutFor(found.cases);
    update({ history: { ...found, cases: joined(earlier ? state.history.cases : [], found.cases) }, ticked: earlier ? state.ticked : [] });
    // The search may have been left for its list before that had arrived.
    if (inList && $("history-search").value && !markedRow($("history-list"))) moveMark($("history-list"), 1);
  } catch (error) {
    update({ history: { cases: [], reviewers: [], problem: error.message } });
  }
}

const searchHistory = inTurn(() => fetchHistory());

function tick(entries, on) {
  const records = entries.map(({ record }) => record);
  update({ ticked: [...state.ticked.filter((record) => !records.includes(record)), ...(on ? records : [])] });
}

const tickedCases = () => state.history?.cases.filter(({ record }) => state.ticked.includes(record)) ?? [];
const tickAllCases = () => state.history && tick(state.history.cases, tickedCases().length < state.history.cases.length);
const pickChange = (entries) => (editor.oneClass
  ? pickClass(caseTitle(entries), (...given) => changeAnswers(entries, ...given), { further: newClassOptions })
  : openCase(entries[0]));

/** Gives a list new options, and keeps its choice if that is among them. */
function redrawOptions(select, options, usual) {
  const { value } = select;
  if (!redraw(select, options, () => options.map(([key, text]) => new Option(text, key)))) return;
  select.value = options.some(([key]) => key === value) ? value : usual;
}

function drawHistory() {
  const { cases, after, reviewers = [], problem } = state.history ?? {};
  const classes = [...(editor.oneClass ? [UNKNOWN] : []), ...[...data.classes.keys()].sort(byName)];
  const people = reviewers.filter((name) => name !== state.reviewer).map((name) => [`=${name}`, name || "No name"]);
  redrawOptions($("history-class"), [["", "Any"], ...classes.map((label) => [String(numberOf(label)), nameOf(label)])], "");
  redrawOptions($("history-by"), [[`=${state.reviewer}`, "You"], [EVERYBODY, "Anybody"], ...people], `=${state.reviewer}`);
  const row = (entry) => caseRow(entry,
    h("input.one-class", { type: "checkbox", ariaLabel: `Tick input ${entry.id}`, onchange: ({ target }) => tick([entry], target.checked) }),
    entry.disputed && h("span.badge.review", "Disputed"),
    [action("c", "Change", () => pickChange([entry])), action("Enter", "Examples", () => openCase(entry), "button.one-class")]);
  const empty = problem ?? (cases ? "No answer matches. Try fewer words, or another reviewer." : state.reviewer ? "Searching…" : "Give your name to see the answers.");
  redrawRows($("history-list"), [caseSubjects(cases), empty], () => (cases?.length ? cases.map(row) : h("li.note", empty)));
  for (const box of $("history-list").querySelectorAll(".case input")) box.checked = state.ticked.includes(box.closest("li").key);
  $("history-more").hidden = !after;
  $("history-tick").disabled = !cases?.length;
  $("history-change").disabled = !tickedCases().length;
  $("history-change").lastChild.textContent = `Change ${counted(tickedCases().length, "ticked answer")}`;
}

function startHistory() {
  fill($("history-bulk"),
    Object.assign(action("t", "Tick all or none", tickAllCases), { id: "history-tick" }),
    Object.assign(action("c", "Change", () => pickChange(tickedCases())), { id: "history-change" }));
  $("history-filters").oninput = searchHistory;
  $("history-more").onclick = () => fetchHistory(state.history);
  leadTo($("history-list"), $("history-search"));
}

const historyView = {
  open() {
    update();
    if (state.reviewer) searchHistory();
    else askName(searchHistory);
  },
  draw: drawHistory,
  refresh: () => refreshCases("history"),
  keys: [
    { keys: ["/"], text: "Search", run: () => $("history-search").select() },
    ...moveKeys($("history-list")),
    { keys: ["c"], text: editor.oneClass ? "Change the ticked answers, or else the marked one" : "Change the marked answer", run: () => (tickedCases().length ? pickChange(tickedCases()) : onMarked($("history-list"), (entry) => pickChange([entry]))()) },
    { keys: ["Enter"], text: "See the whole input with training examples", run: onMarked($("history-list"), (entry) => openCase(entry)) },
    { keys: [" ", "x"], shown: ["Space"], text: "Tick the marked answer", run: onMarked($("history-list"), (entry) => tick([entry], !state.ticked.includes(entry.record))), oneClass: true },
    { keys: ["t"], text: "Tick all or none", run: tickAllCases, oneClass: true },
    { keys: ["m"], text: "Show earlier answers", run: () => state.history?.after && fetchHistory(state.history) },
    undoKey,
  ],
};

/** Settled rows stay until the view is opened again, so that nothing moves under the lead's hands. */
async function refreshDisputes() {
  if (!state.reviewer) return;
  const found = await ask("disputes");
  const known = state.disputes?.cases ?? [];
  // Another lead may have settled them.
  for (const { record, disputed } of known) if (disputed !== found.some((entry) => entry.record === record)) state.outdated.add(record);
  layOutFor(found);
  update({ disputes: { cases: joined(known, found) } });
  if (!markedRow($("dispute-list")) && found.length && !topDialog()) moveMark($("dispute-list"), 1);
  await refreshCases("disputes");
}

const toNextDispute = () => moveMark($("dispute-list"), 1);

/** A desk for one dispute, whose choices are the answers that differ. */
function disputeDesk(entry) {
  const choices = standingLabels(entry).map((label) => ({ class: label }));
  function decide(label, proposal) {
    changeAnswers([entry], label, proposal);
    toNextDispute();
  }
  return { current: () => ({ choices, text: entry.text }), decide, further: newClassOptions };
}

const isOpenDispute = (entry) => entry.disputed && unsentLabel(entry) === undefined;

function drawDisputes() {
  const cases = state.disputes?.cases;
  function row(entry) {
    const place = disputeDesk(entry);
    const choices = isOpenDispute(entry) ? standingLabels(entry).map((label) => choiceButton(place.current(), label, place)) : [];
    return caseRow(entry, undefined, !entry.disputed && h("b.saved", "✓ Settled"),
      [choices, otherAnswers(place, () => caseTitle([entry])), action("Enter", editor.oneClass ? "Examples" : "Another answer", () => openCase(entry, toNextDispute))]);
  }
  const empty = cases ? "There is no disagreement to settle." : state.reviewer ? "Fetching them…" : "Give your name to settle them.";
  const offered = () => JSON.stringify(markedRow($("dispute-list")) && standingLabels(markedRow($("dispute-list")).subject));
  const before = offered();
  redrawRows($("dispute-list"), [caseSubjects(cases), empty], () => (cases?.length ? cases.map(row) : h("li.note", empty)));
  // A colleague's step may have given the digits other classes.
  if (offered() !== before) newlyShown();
}

function onDisputeKey(entry, key) {
  // The last row keeps the mark when it is settled, and its digits no longer show.
  if (/\d/.test(key) && !isOpenDispute(entry)) return ignoreKey();
  return classKeys(disputeDesk(entry), () => caseTitle([entry])).find(({ keys }) => keys.includes(key)).run(key);
}

const disputesView = {
  forLeads: true,
  open() {
    update({ disputes: undefined, marked: { ...state.marked, "dispute-list": undefined } });
    if (state.reviewer) sync();
    else askName();
  },
  draw: drawDisputes,
  refresh: refreshDisputes,
  get keys() {
    return [
      ...moveKeys($("dispute-list")),
      ...classKeys().map((binding) => ({ ...binding, run: onMarked($("dispute-list"), onDisputeKey) })),
      { keys: ["Enter"], text: "See the whole input with training examples", run: onMarked($("dispute-list"), (entry) => openCase(entry, toNextDispute)) },
      undoKey,
    ];
  },
};
