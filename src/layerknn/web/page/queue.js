// The reviewer's place in the queue: the few items in hand, and the steps that can be undone.
//
// Only the reviewer takes an item off the screen. If it has gone to somebody else meanwhile, their
// answer is kept as a second one.

const HAND = 3;
const UNDO_STEPS = 50;
const RENEW_MS = 15_000;
const IDLE_MS = 10 * 60_000;

const isIdle = () => Date.now() - state.lastActive > IDLE_MS;

async function refill() {
  if (!state.reviewer || !state.working) return;
  const { touched } = state;
  const ours = state.hand.filter(({ record }) => state.held.includes(record) || touched.has(record));
  touched.clear();
  const have = state.hand.filter((item) => item.pool).map((item) => item.record);
  const { held, items, counts } = await ask("next", { ...seat(), have, count: isIdle() ? 0 : Math.max(HAND, ours.length) });
  for (const { records } of state.outbox.values()) for (const record of records) touched.add(record);
  const onScreen = view === "review" && desk.current();
  const hand = state.hand
    .filter((item) => item === onScreen || held.includes(item.record) || touched.has(item.record))
    .map((item) => (item.pool ? item : { ...items.find(({ record }) => record === item.record), ...item }));
  hand.push(...items.filter(({ record }) => !touched.has(record) && !hand.some((item) => item.record === record)));
  update({ hand, held, counts, answeredBefore: Math.min(state.answeredBefore ?? Infinity, counts.answered) });
}

/** Takes a step of this `kind` with `items`. `proposal` is the name of a missing class. */
function takeStep(kind, items, { label, proposal, bulk = false } = {}) {
  const records = items.map((item) => item.record);
  const name = items.length > 1 || bulk ? counted(items.length, "item") : `#${items[0].id}`;
  const step = { ...seat(), kind, key: newKey(), records, label: numberOf(label), proposal, bulk };
  const steps = [...state.steps, { ...step, name }].slice(-UNDO_STEPS);
  for (const record of records) state.touched.add(record);
  if (isFromQueue(step)) state.behind.set(step.key, items[0]);
  for (const key of state.behind.keys()) if (!steps.some((kept) => kept.key === key)) state.behind.delete(key);
  send(step);
  update({ steps, hand: state.hand.filter((item) => !records.includes(item.record)), undone: undefined, notice: undefined });
}

const isFromQueue = ({ kind, bulk }) => ["answer", "skip"].includes(kind) && !bulk;

function undo() {
  const step = state.steps.at(-1);
  if (!step) return notify("There is nothing to undo in this tab.");
  let { hand } = state;
  if (isFromQueue(step)) {
    const [record] = step.records;
    state.touched.add(record);
    hand = [state.behind.get(step.key) ?? { record }, ...hand.filter((item) => item.record !== record)];
  }
  send({ holder: state.holder, reviewer: step.reviewer, kind: "undo", key: step.key, records: step.records, bulk: !isFromQueue(step) });
  update({ hand, steps: state.steps.slice(0, -1), undone: step });
}

const undoKey = { keys: ["u"], text: "Undo your last step", run: undo };

function acknowledged(step, { answered, late }) {
  if (step.holder !== state.holder || step.label === undefined) return;
  const left = step.records.length - answered;
  if (late.length) {
    const which = step.records.length > 1 ? counted(late.length, "item") : "that item";
    notify(`${late[0] || "Somebody"} had answered ${which} meanwhile. Yours is kept as a second answer.`);
  } else if (left && step.records.length > 1) {
    notify(`Your answer counts for ${answered} of the ${step.records.length} items. The others were erased, or have to be answered one by one.`);
  } else if (left) {
    notify("That item has been erased from the journal, so it takes no answer.");
  }
}

const desk = {
  current: () => (state.hand[0]?.pool ? state.hand[0] : undefined),
  decide: (label, proposal) => takeStep("answer", [desk.current()], { label, proposal }),
  skip: () => takeStep("skip", [desk.current()]),
  undo,
  edited: () => update(),
  trace: (item) => ask(`layers?record=${item.record}`),
  similar: () => answerTogether({ like: desk.current().record }, desk.current()),
  further: (...given) => newClassOptions(...given),
};

function nameForm(done) {
  const input = nameInput(state.reviewer ?? "", { autocomplete: "name" });
  function onsubmit(event) {
    event.preventDefault();
    hush();
    attempt(() => localStorage.setItem("layerknn reviewer", input.value.trim()));
    update({ reviewer: input.value.trim() });
    done?.();
    sync();
  }
  queueMicrotask(() => input.focus());
  return h("form.stack", { onsubmit },
    h("label.stack", "Your name, which is stored with your answers", input), h("button.primary", { type: "submit" }, "Continue"));
}

function askName(then) {
  const box = dialog("Who is reviewing?", "naming", nameForm(() => {
    box.finish();
    then?.();
  }));
}

/** What stands in the card's place when there is no item, as a title and a function that draws the rest. */
function withoutItem() {
  const { reviewer, counts, hand, touched, steps } = state;
  if (!reviewer) return ["Who is reviewing?", nameForm];
  if (isIdle()) return ["Paused", () => h("p", "You were away, so your items went back to the team. Press any key to go on.")];
  if (!counts || hand.length || sendable().length || touched.size) return ["Fetching the next item…", () => []];
  if (poolPanel()) return poolPanel();
  const [skipped, others] = [counts.skipped_by_me, counts.open - counts.skipped_by_me];
  const unskip = () => ask("unskip", seat()).then(sync, (error) => notify(error.message));
  const title = counts.open ? "Nothing is left for you" : counts.answered ? "The queue is clear" : "Nothing is queued yet";
  return [title, () => [
    others > 0 && h("p", `Open in other reviewers' tabs: ${counted(others, "item")}. Those of a closed tab come back within minutes.`),
    skipped && h("button.primary", { onclick: unskip }, `Go through your ${counted(skipped, "skipped item")}`),
    counts.answered > 0 && data.lead && !poolCounts() && h("p", "The detector learns from the answers when you ask it to. ", h("button", { onclick: startLearning }, "Learn now")),
    !poolCounts() && h("p.quiet", "New items appear here by themselves when inputs are assessed with ", h("code", "--record"), "."),
    state.news.pool?.proven && data.lead && h("button", { onclick: downloadLabels }, "Download the pool's labels"),
    steps.length && action("u", "Undo the last step", undo),
  ]];
}

async function downloadLabels() {
  try {
    download("labels.csv", "text/csv", await (await request("labels", undefined, data.identity)).blob());
  } catch (error) {
    notify(error.message);
  }
}

/** The counts above the card, or nothing if no pool is being labelled. */
function poolCounts() {
  const { pool } = state.news;
  if (!pool || pool.proven) return undefined;
  const left = pool.left > 20 ? Math.round(pool.left / 10) * 10 : pool.left;
  return [
    h("span", h("b", thousands(pool.answered)), ` of ${thousands(pool.inputs)} labelled by people`),
    left !== null && meter(pool.answered / (pool.answered + left || 1)),
    h("span.quiet", left === null ? "The first round will tell how many more it takes" : `probably ${thousands(left)} more`),
  ];
}

/** As `withoutItem`, if a pool has something to say. The server learns between its rounds. */
function poolPanel() {
  const { news: { pool, learning }, counts } = state;
  if (pool?.proven) {
    const ending = () => (data.lead
      ? h("button.primary", { onclick: downloadLabels }, "Download the labels")
      : h("p.quiet", "A lead can download the labels here."));
    return (!counts.open || learning?.result === null) && ["All inputs have a label", () => [h("p", pool.text), ending()]];
  }
  if (!pool || (counts.open && learning?.result !== null)) return undefined;
  if (!learning?.result) return ["Learning from the answers…", () => h("p", "The next inputs appear here by themselves.")];
  return ["This round is over", () => [
    h("p", learning.result),
    data.lead && h("button", { onclick: startLearning }, "Learn again"),
  ]];
}

function drawQueue() {
  const { counts, reviewer, answeredBefore } = state;
  const [item, target] = [desk.current(), $("detail")];
  if (!item) {
    const [title, rest] = withoutItem();
    redraw(target, [title, reviewer && [counts, state.news.pool, state.news.learning]], () => h("div.empty.stack", h("h2", title), rest()));
  } else if (redraw(target, item.record, () => [])) {
    layOutFor([item, ...item.pool]);
    drawCard(target, desk, [h("h2", `Input #${item.id}`), h("span.quiet", `recorded ${moment(item.time)}`)]);
    target.scrollTop = 0;
    scrollTo(0, 0);
  }
  const done = counts && counts.answered - answeredBefore;
  fill($("counts"), poolCounts() ?? (counts && [
    h("span", h("b", thousands(counts.open)), " open"),
    Object.assign(meter(done / (done + counts.open || 1)), { title: "What the team has answered since you opened this tab" }),
    h("span.quiet", `${thousands(counts.answered_by_me)} answered by you`),
  ]));
}

const moment = (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

function described({ kind, name, label, proposal }) {
  if (kind === "skip") return `Skipped ${name}`;
  return `${name}: ${proposal ? `proposed “${proposal}”` : editor.name(labelOf(label))}`;
}

/** Says in each view what the last step was, and whether it is safe. The queue's card has its own Undo. */
function drawLastStep() {
  const { undone, steps, outbox, refused } = state;
  const what = undone ? `Undone: ${described(undone)}` : steps.length && described(steps.at(-1));
  const unsaved = outbox.size + refused.size > 0;
  const line = () => what && [h("span", what), unsaved ? h("b.warning", "Not saved yet") : h("b.saved", "✓ Saved")];
  redraw($("last"), [what, unsaved], line);
  for (const place of document.querySelectorAll(".last-step")) {
    redraw(place.firstElementChild, [what, unsaved], line);
    place.hidden = !what;
    place.lastElementChild.disabled = !steps.length;
  }
}

function startQueue() {
  function onActivity() {
    const away = isIdle();
    state.lastActive = Date.now();
    if (away) sync();
  }
  for (const event of ["keydown", "pointerdown"]) addEventListener(event, onActivity, true);
  for (const place of document.querySelectorAll(".last-step")) fill(place, h("p", { role: "status" }), action("u", "Undo", undo));
  setInterval(sync, RENEW_MS);
  $("name").onclick = () => askName();
}

const queueView = {
  open() {
    update({ working: true });
    sync();
  },
  draw: drawQueue,
  get keys() {
    return [...cardKeys(desk), { keys: ["/"], run: () => cardKeys(desk).find(({ keys }) => keys.includes("c")).run() }];
  },
};
