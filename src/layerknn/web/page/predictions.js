// The report's list of predictions: filters, order, and the place in it.

const PAGE = 100;
const hasTruth = data.queue.some((entry) => entry.truth !== undefined);
const isWrong = (entry) => entry.truth !== undefined && !same(entry.truth, entry.class);
const classesOf = (entry) => (Array.isArray(entry.class) ? entry.class.map((part) => part[2]) : [entry.class]);
const [PASSED, REVIEW] = data.budgeted ? ["Accepted", "Sent to review"] : ["Likely right", "Likely wrong"];
const VERDICTS = {
  all: ["All", () => true],
  review: [REVIEW, (entry) => entry.review],
  passed: [PASSED, (entry) => !entry.review],
  unlike: ["Unlike training data", (entry) => entry.unlike],
  ...(data.hasModel && { overruled: ["Second opinion differs", (entry) => !same(entry.second, entry.class)] }),
  ...(hasTruth && { wrong: ["Wrong by its label", isWrong] }),
  ...(data.detailed < data.total && { detailed: ["With evidence", hasEvidence] }),
  ...(!embedded && {
    open: [`${REVIEW}, not answered`, (entry) => entry.review && decisionOn(entry) === undefined],
    answered: ["Answered", (entry) => decisionOn(entry) !== undefined],
  }),
};
// The data comes in the first order, and sorting is stable.
const ORDERS = {
  need: ["To review first", () => 0],
  doubt: ["Most doubtful", (entry) => -entry.error],
  unlike: ["Least like training data", (entry) => -entry.ood],
  ...(data.scored && { confident: ["Model surest, yet doubtful", (entry) => -entry.softmax * entry.error] }),
  answer: [data.answer, (entry) => classesOf(entry)[0] ?? UNKNOWN],
  input: ["Input order", (entry) => entry.index],
};
const UNFILTERED = { verdict: "all", class: "", sort: "need", search: "" };
let listed = [];
let place = 0;
// The list's elements are those of `listed` from here on.
let firstListed = 0;

function verdicts(entry) {
  return [
    entry.review ? h("span.badge.review", `! ${REVIEW}`) : h("span.badge.passed", `✓ ${PASSED}${entry.corrected ? " with the second opinion" : ""}`),
    entry.unlike && h("span.badge.unlike", "◆ Unlike training data"),
  ];
}

function item(entry, onclick) {
  const marks = verdicts(entry).filter(Boolean);
  for (const mark of marks) [mark.title, mark.textContent] = [mark.textContent.slice(2), mark.textContent[0]];
  const truth = entry.truth !== undefined ? (isWrong(entry) ? " · wrong" : " · right") : "";
  const named = (label) => breakable(editor.name(label, entry));
  const second = !same(entry.second, entry.class) && h("span.quiet", " → ", named(entry.second));
  return h("button.item", { onclick },
    sample(entry),
    h("span.answer", h("b", entry.problem ? "not judged" : named(entry.class)), second),
    h("span.id", marks, `#${entry.id}${truth}`),
    h("span.doubt", { title: `Chance that ${data.who} is wrong` }, percent(entry.error), meter(entry.error)),
    live(h("span.decided"), () => decisionOn(entry) !== undefined && ["✓ Answered: ", named(decisionOn(entry))]));
}

/** Lists the predictions from `from` to `to`, besides those that are listed and adjoin them. */
function list(from, to) {
  const items = (start, end) => listed.slice(start, end).map((entry, at) => h("li", item(entry, () => select(start + at, true))));
  const start = Math.max(0, from);
  if (start > firstListed + $("queue").children.length || to < firstListed) $("queue").replaceChildren();
  if (!$("queue").children.length) firstListed = start;
  $("queue").append(...items(firstListed + $("queue").children.length, to));
  $("queue").prepend(...items(start, firstListed));
  firstListed = Math.min(firstListed, start);
  $("earlier").hidden = !firstListed;
  $("more").hidden = firstListed + $("queue").children.length >= listed.length;
}

function scrollToPlace() {
  const current = $("queue").querySelector("[aria-current]");
  if (!current) return;
  // In a notebook, scrolling into view would move the whole notebook.
  const box = $("queue").parentNode;
  box.scrollTop = Math.min(current.offsetTop, Math.max(box.scrollTop, current.offsetTop + current.offsetHeight - box.clientHeight));
}

function select(wanted, focus = $("queue").contains(document.activeElement)) {
  place = Math.max(0, Math.min(wanted, listed.length - 1));
  list(place - PAGE / 4, place + PAGE);
  if (!listed.length) return fill($("detail"), h("p.note", "No prediction matches these filters."));
  remember({ index: listed[place].index });
  $("queue").querySelector("[aria-current]")?.removeAttribute("aria-current");
  $("queue").children[place - firstListed].firstChild.ariaCurrent = "true";
  scrollToPlace();
  drawPrediction(listed[place]);
  $("detail").scrollTop = 0;
  if (focus) $("detail").focus({ preventScroll: true });
}

const searchText = (entry) => (entry.folded ??= folded(`#${entry.id} ${entry.text ?? entry.fields?.flat().join(" ") ?? ""}`));

/** Applies the filters, and selects the input at `index` of the data if it passes them. */
function filter(index) {
  const filters = Object.fromEntries(Object.keys(UNFILTERED).map((id) => [id, $(id).value]));
  remember({ filters });
  const [[, passes], [, key]] = [VERDICTS[filters.verdict], ORDERS[filters.sort]];
  const [words, typed] = [wordsOf(filters.search), filters.search.trim()];
  const named = (entry) => entry.id === typed || `#${entry.id}` === typed;
  listed = data.queue
    .filter((entry) => passes(entry) && (!filters.class || classesOf(entry).includes(Number(filters.class))))
    .filter((entry) => words.every((word) => searchText(entry).includes(word)))
    .sort((a, b) => named(b) - named(a) || key(a) - key(b));
  const among = data.queue.length < data.total ? ` listed, out of ${thousands(data.total)}` : "";
  // An answer leaves its input in the list, so that nothing moves, but it may no longer pass.
  live($("count"), () => {
    const passing = listed.filter(passes);
    const detailed = passing.filter(hasEvidence).length;
    const scope = detailed < passing.length ? `; ${thousands(detailed)} with evidence` : "";
    return `${thousands(passing.length)} of ${thousands(data.queue.length)}${among}${scope}`;
  });
  $("queue").replaceChildren();
  select(listed.findIndex((entry) => entry.index === index));
}

function setFilters(given, index) {
  for (const [id, value] of Object.entries(UNFILTERED)) {
    $(id).value = given[id] ?? value;
    if ($(id).selectedIndex < 0) $(id).value = value;
  }
  filter(index);
}

/** Selects the input at `index` of the data, and drops the filters if they hide it. */
function goTo(index) {
  const at = listed.findIndex((entry) => entry.index === index);
  if (at < 0) setFilters({}, index);
  else select(at);
}

function onSearchKey(event) {
  if (event.isComposing || !["Escape", "Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  if (event.key === "Escape") {
    $("search").value = "";
    filter(tab.index);
  }
  $("detail").focus({ preventScroll: true });
}

function startPredictions() {
  for (const [id, choices] of [["verdict", VERDICTS], ["sort", ORDERS]]) {
    $(id).append(...Object.entries(choices).map(([value, [text]]) => new Option(text, value)));
  }
  const given = [...new Set(data.queue.flatMap(classesOf))];
  given.sort(byName);
  $("class").append(new Option("All", ""), ...given.map((label) => new Option(label === UNKNOWN && !editor.oneClass ? "not judged" : nameOf(label), label)));
  for (const id of ["verdict", "class", "sort"]) {
    $(id).onchange = () => {
      filter();
      $("detail").focus({ preventScroll: true });
    };
  }
  $("search").oninput = () => filter();
  $("search").onkeydown = onSearchKey;
  $("more").onclick = () => list(firstListed, firstListed + $("queue").children.length + PAGE);
  $("earlier").onclick = () => list(firstListed - PAGE, firstListed);
  setFilters(tab.filters ?? {}, tab.index);
}

const predictionKeys = [
  { keys: ["j", "ArrowDown"], shown: ["j", "↓"], text: "Next prediction", run: () => select(place + 1), repeats: true },
  { keys: ["k", "ArrowUp"], shown: ["k", "↑"], text: "Previous prediction", run: () => select(place - 1), repeats: true },
  { keys: ["Home"], text: "First prediction", run: () => select(0) },
  { keys: ["/"], text: "Search", run: () => $("search").select() },
];
