// The review queue: filters, order, and the place in it.

const PAGE = 100;
const hasTruth = data.queue[0].truth !== undefined;
const VERDICTS = {
  all: ["All", () => true],
  review: [data.budgeted ? "Sent to review" : "Likely wrong", (entry) => entry.review],
  passed: [data.budgeted ? "Accepted" : "Likely right", (entry) => !entry.review],
  unlike: ["Unlike training data", (entry) => entry.unlike],
  overruled: ["Second opinion differs", (entry) => entry.second !== entry.class],
  ...(hasTruth && { wrong: ["Wrong by its label", isWrong] }),
  ...(data.detailed < data.total && { detailed: ["With evidence", (entry) => entry.layers] }),
};
// The data comes most doubtful first, and sorting is stable.
const ORDERS = {
  doubt: ["Most doubtful", () => 0],
  unlike: ["Least like training data", (entry) => -entry.ood],
  confident: ["Softmax surest, yet doubtful", (entry) => -entry.softmax * entry.error],
  answer: ["Model's answer", (entry) => entry.class],
  input: ["Input order", (entry) => entry.index],
};
let listed = [];
let place = 0;

function answer(entry) {
  const second = entry.second !== entry.class && h("span.quiet", " → ", className(entry.second), "?");
  return h("span.answer", h("b", className(entry.class)), second);
}

function item(entry, onclick) {
  const marks = verdicts(entry).filter(Boolean);
  for (const mark of marks) [mark.title, mark.textContent] = [mark.textContent.slice(2), mark.textContent[0]];
  const truth = hasTruth ? (isWrong(entry) ? " · wrong" : " · right") : "";
  return h("button.item", { onclick },
    sample(entry),
    answer(entry),
    h("span.id", marks, `#${entry.id}${truth}`),
    h("span.doubt", { title: "Error probability" }, percent(entry.error), meter(entry.error)));
}

function listUpTo(count) {
  const from = $("queue").children.length;
  const items = listed.slice(from, count).map((entry, at) => h("li", item(entry, () => select(from + at))));
  $("queue").append(...items);
  $("more").hidden = $("queue").children.length === listed.length;
}

function select(wanted) {
  if (!listed.length) return $("detail").replaceChildren(h("p.note", "No prediction matches these filters."));
  place = Math.max(0, Math.min(wanted, listed.length - 1));
  listUpTo(place + PAGE);
  $("queue").querySelector("[aria-current]")?.removeAttribute("aria-current");
  const current = $("queue").children[place].firstChild;
  current.ariaCurrent = "true";
  // In a notebook, scrolling into view would move the whole notebook.
  const list = $("queue").parentNode;
  const [top, bottom] = [current.offsetTop, current.offsetTop + current.offsetHeight];
  list.scrollTop = Math.min(top, Math.max(list.scrollTop, bottom - list.clientHeight));
  if ($("queue").contains(document.activeElement)) current.focus({ preventScroll: true });
  $("detail").replaceChildren(...evidence(listed[place]));
}

function filter() {
  const [, passes] = VERDICTS[$("verdict").value];
  const [, key] = ORDERS[$("sort").value];
  const [label, words] = [$("class").value, $("search").value.trim().toLowerCase()];
  listed = data.queue
    .filter((entry) => passes(entry) && (!label || entry.class === Number(label)))
    .filter((entry) => `#${entry.id} ${entry.text ?? ""}`.toLowerCase().includes(words))
    .sort((a, b) => key(a) - key(b));
  const among = data.queue.length < data.total ? ` listed, out of ${thousands(data.total)}` : "";
  const detailed = listed.filter((entry) => entry.layers).length;
  const scope = detailed < listed.length ? `; ${detailed} with evidence` : "";
  $("count").textContent = `${thousands(listed.length)} of ${thousands(data.queue.length)}${among}${scope}`;
  $("queue").replaceChildren();
  $("more").hidden = true;
  select(0);
}

function resetFilters({ verdict = "all", class: label = "" }) {
  [$("verdict").value, $("class").value, $("sort").value, $("search").value] = [verdict, label, "doubt", ""];
  filter();
}

function startQueue() {
  for (const [id, choices] of [["verdict", VERDICTS], ["sort", ORDERS]]) {
    $(id).append(...Object.entries(choices).map(([value, [text]]) => new Option(text, value)));
  }
  const given = [...new Set(data.queue.map((entry) => entry.class))];
  given.sort((a, b) => data.classes[a].localeCompare(data.classes[b], "en", { numeric: true }));
  $("class").append(new Option("All", ""), ...given.map((label) => new Option(data.classes[label], label)));
  for (const id of ["verdict", "class", "sort", "search"]) $(id).oninput = filter;
  $("more").onclick = () => listUpTo($("queue").children.length + PAGE);
  filter();
}

const queueKeys = {
  ArrowDown: () => select(place + 1),
  ArrowUp: () => select(place - 1),
  j: () => select(place + 1),
  k: () => select(place - 1),
  Home: () => select(0),
  "/": () => $("search").focus(),
};
