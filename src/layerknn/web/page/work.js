// The reviewer's place in the queue: the few items in hand, and the steps that can be undone.

const HAND = 3;
const UNDO_STEPS = 50;
const RENEW_MS = 15_000;
const IDLE_MS = 10 * 60_000;
const STARTLE_MS = 600;

// The seat is stored only while the page is away, so a reload keeps it and a copied tab does not.
const holder = tab.holder ?? newKey();
remember({ holder: undefined, steps: tab.steps ?? [] });
addEventListener("pagehide", () => remember({ holder }));
addEventListener("pageshow", () => remember({ holder: undefined }));

let reviewer = tab.reviewer ?? attempt(() => localStorage.getItem("layerknn reviewer"));
const seat = () => ({ holder, reviewer });
/** The first is on the screen. One without `choices` has yet to arrive. */
let hand = tab.record ? [{ record: tab.record }] : [];
let [counts, drawn, working, paused, lastActive, startled] = [undefined, undefined, false, false, Date.now(), 0];
/** The records that were acted on since the last request for items went out. */
const touched = new Set();
/** The items of the steps that can be undone, so that an undo needs no wait. */
const behind = new Map();

async function refill() {
  if (!reviewer || !working) return;
  touched.clear();
  const have = hand.filter((item) => item.choices).map((item) => item.record);
  const found = await ask("next", { ...seat(), have, count: paused ? 0 : Math.max(HAND, hand.length) });
  for (const { records } of outbox.values()) for (const record of records) touched.add(record);
  const [current, arrived] = [desk.current(), new Map(found.items.map((item) => [item.record, item]))];
  hand = hand.filter(({ record }) => found.held.includes(record) || touched.has(record)).map((item) => (item.choices ? item : (arrived.get(item.record) ?? item)));
  hand.push(...found.items.filter(({ record }) => !touched.has(record) && !hand.some((item) => item.record === record)));
  counts = found.counts;
  remember({ answeredBefore: Math.min(tab.answeredBefore ?? Infinity, counts.answered) });
  if (current && current !== hand[0] && !paused) {
    // A key that was meant for the old item must not answer the new one.
    startled = Date.now();
    notify(`Input #${current.id} has gone to somebody else, or has been answered meanwhile.`);
  }
  drawWork();
}

/** Answers `items` with `label`, or skips one if that is undefined. */
function act(items, label, bulk = false) {
  const records = items.map((item) => item.record);
  const step = { kind: label === undefined ? "skip" : "answer", key: newKey(), records, label, bulk };
  // These tie an answer to this journal, should it ever be downloaded.
  const checks = items.map((item) => item.check);
  for (const record of records) touched.add(record);
  hand = hand.filter((item) => !records.includes(item.record));
  const steps = [...tab.steps, { ...step, name: bulk ? counted(items.length, "item") : `#${items[0].id}` }].slice(-UNDO_STEPS);
  if (!bulk) behind.set(step.key, items[0]);
  for (const key of behind.keys()) if (!steps.some((kept) => kept.key === key)) behind.delete(key);
  remember({ steps, undone: undefined });
  notice = undefined;
  send({ ...step, checks, ...seat() });
  drawWork();
}

function undo() {
  const step = tab.steps.pop();
  if (!step) return notify("There is nothing to undo in this tab.");
  remember({ undone: step.name });
  if (!step.bulk) {
    const [record] = step.records;
    touched.add(record);
    hand = [behind.get(step.key) ?? { record }, ...hand.filter((item) => item.record !== record)];
  }
  paused = false;
  send({ kind: "undo", key: step.key, records: step.records, bulk: step.bulk, ...seat() });
  drawWork();
}

function acknowledged(action, { answered, late }) {
  if (action.holder !== holder || action.kind !== "answer") return;
  if (late.length) notify(`${late[0] || "Somebody"} had answered meanwhile. Yours is kept as a second answer.`);
  else if (answered < action.records.length) notify("An item is no longer in the journal, so your answer was not needed.");
}

const settled = () => desk.current() && Date.now() - startled > STARTLE_MS;
const desk = {
  current: () => (hand[0]?.choices && !paused ? hand[0] : undefined),
  decide: (label) => settled() && act([hand[0]], label),
  skip: () => settled() && act([hand[0]]),
  undo,
  trace: (item) => ask(`layers?record=${item.record}`),
  similar: () => answerTogether({ like: hand[0].record }, hand[0]),
};

function nameForm(done) {
  const input = h("input", { required: true, maxLength: 80, pattern: ".*\\S.*", autocomplete: "name", value: reviewer ?? "" });
  function onsubmit(event) {
    event.preventDefault();
    reviewer = input.value.trim();
    remember({ reviewer });
    attempt(() => localStorage.setItem("layerknn reviewer", reviewer));
    done?.();
    drawWork();
    sync();
  }
  queueMicrotask(() => input.focus());
  return h("form.stack", { onsubmit },
    h("label.stack", "Your name, which is stored with your answers", input), h("button.primary", "Continue"));
}

function resume() {
  paused = false;
  counts = undefined;
  drawWork();
  sync();
}

/** What stands in the card's place when there is no item, as a title and a function that draws the rest. */
function withoutItem() {
  if (!reviewer) return ["Who is reviewing?", nameForm];
  if (paused) return ["Paused", () => [h("p", "You were away, so your items went back to the team."), h("button.primary", { onclick: resume }, "Continue")]];
  if (!counts || hand.length || outbox.size || touched.size) return ["Fetching the next item…", () => []];
  const [skipped, others] = [counts.skipped_by_me, counts.open - counts.skipped_by_me];
  const unskip = () => ask("unskip", seat()).then(sync, (error) => notify(error.message));
  const title = counts.open ? "Nothing is left for you" : counts.answered ? "The queue is clear" : "Nothing is queued yet";
  return [title, () => [
    others > 0 && h("p", `Open in other reviewers' tabs: ${counted(others, "item")}. Those of a closed tab come back within minutes.`),
    skipped && h("button.primary", { onclick: unskip }, `Go through your ${counted(skipped, "skipped item")}`),
    counts.answered > 0 && h("p", "To have the detector learn from the answers, run ", h("code", "layerknn learn RUN"), "."),
    h("p.quiet", "New items appear here by themselves when inputs are assessed with ", h("code", "--record"), "."),
    tab.steps.length && action("u", "Undo the last step", undo),
  ]];
}

function drawWork() {
  const item = desk.current();
  const [title, rest] = item ? [] : withoutItem();
  const wanted = item ?? `${title} ${reviewer && JSON.stringify(counts)}`;
  if (wanted !== drawn) {
    drawn = wanted;
    // A class that is being picked was meant for the item before.
    if (Date.now() - startled < STARTLE_MS) document.querySelector("dialog.picker")?.close();
    if (item) {
      layOutFor([item, ...item.pool]);
      const when = new Date(1000 * item.time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
      drawCard($("detail"), desk, [h("h2", `Input #${item.id}`), h("span.quiet", `recorded ${when}`)]);
      $("detail").scrollTop = 0;
      if (view === "review") scrollTo(0, 0);
    } else {
      fill($("detail"), h("div.empty.stack", h("h2", title), rest()));
    }
  }
  remember({ record: hand[0]?.record });
  drawState();
}

function drawState() {
  $("name").hidden = !reviewer;
  $("name").textContent = reviewer;
  const done = counts && counts.answered - tab.answeredBefore;
  fill($("counts"), counts && [
    h("span", h("b", thousands(counts.open)), " open"),
    Object.assign(meter(done / (done + counts.open || 1)), { title: "What the team has answered since you opened this tab" }),
    h("span.quiet", `${thousands(counts.answered_by_me)} answered by you`),
  ]);
  const step = tab.steps.at(-1);
  const what = tab.undone ? `Undone: ${tab.undone}` : step && (step.kind === "skip" ? `Skipped ${step.name}` : `${step.name}: ${nameOf(step.label)}`);
  fill($("last"), what && [h("span", what), outbox.size ? h("b.warning", "Not saved yet") : h("b.saved", "✓ Saved")]);
  for (const line of document.querySelectorAll(".last-step")) fill(line, [...$("last").cloneNode(true).children]);
  drawAlerts();
}

function openQueue() {
  working = true;
  drawWork();
  sync();
}

function startWork() {
  for (const event of ["keydown", "pointerdown"]) addEventListener(event, () => (lastActive = Date.now()), true);
  setInterval(() => {
    paused ||= hand.length > 0 && Date.now() - lastActive > IDLE_MS;
    sync();
  }, RENEW_MS);
  addEventListener("beforeunload", (event) => outbox.size && trouble && event.preventDefault());
  $("name").onclick = () => askName();
  drawState();
  sync();
}

function askName(then) {
  const box = dialog("Who is reviewing?", "naming", nameForm(() => {
    box.close();
    then?.();
  }));
}
