// One prediction: its figures, the flow of the vote through the layers, and the neighbours.

const LETTERS = "ABCD";

// What stands for a class where its name has no room. Digits stand for themselves.
const lettered = data.classes.some((name) => name.length > 1);

/** The classes that get a colour: the model's answer, then its rivals. */
function rolesOf(entry) {
  const votes = new Map();
  entry.layers?.forEach(({ shares }, depth) => {
    for (const [label, count] of shares) votes.set(label, (votes.get(label) ?? 0) + count * (depth + 1));
  });
  const popular = [...votes.keys()].sort((a, b) => votes.get(b) - votes.get(a));
  const roles = new Set([entry.class, entry.second, entry.truth ?? entry.class, ...popular]);
  return [...roles].slice(0, LETTERS.length);
}

/** Where each role's part of a layer's bar starts and ends, from 0 to 1. The last is the rest. */
function segments(layer, roles) {
  const shares = new Map(layer.shares);
  const counts = roles.map((label) => shares.get(label) ?? 0);
  counts.push(data.k - counts.reduce((sum, count) => sum + count));
  let end = 0;
  return counts.map((count, place) => ({
    role: place < roles.length ? place : -1,
    count,
    start: end,
    end: (end += count / data.k),
  }));
}

/** Half of the bands between two layers' bars: the upper from y = 0 to 1, the lower from 1 to 2. */
function bands(above, below, half) {
  const paths = (above && below ? above : []).map((a, place) => {
    const b = below[place];
    const down = `M${a.start} 0C${a.start} 1 ${b.start} 1 ${b.start} 2`;
    return svg("path", { class: `role${a.role}`, d: `${down}H${b.end}C${b.end} 1 ${a.end} 1 ${a.end} 0Z` });
  });
  return svg("svg", { viewBox: `0 ${half} 1 1`, preserveAspectRatio: "none" }, ...paths);
}

function bar(layer, parts, roles) {
  const title = layer.shares.map(([label, count]) => `${count} × ${data.classes[label]}`).join("\n");
  const pieces = parts.filter((part) => part.count).map(({ role, count }) => {
    const share = count / data.k;
    const name = role < 0 ? "other" : data.classes[roles[role]];
    const short = role < 0 ? "" : lettered ? LETTERS[role] : name;
    const texts = [`${name} ×${count}`, `${short} ×${count}`];
    const text = texts.find((candidate) => candidate.length <= 28 * share) ?? short;
    return h(`span.role${role}`, { style: `width: ${100 * share}%` }, text);
  });
  return h("div.bar", { title, role: "img", ariaLabel: title }, pieces);
}

/** Names a layer's leading class if it is hidden among the others. */
function leader({ shares: [[label, count]] }, roles) {
  return !roles.includes(label) && h("span.leader", `led by ${data.classes[label]} ×${count}`);
}

function flow(entry, roles) {
  const parts = entry.layers.map((layer) => segments(layer, roles));
  const most = Math.log(Math.max(2, Math.min(data.k, data.classes.length)));
  const rows = entry.layers.map((layer, at) =>
    h("div.layer",
      h("div.name", data.layers[at].split(/(?<=\.)/).flatMap((part) => [part, h("wbr")]),
        layer.changed && h("span.change", "⇄ change")),
      h("div.stream", bands(parts[at - 1], parts[at], 1), bar(layer, parts[at], roles), bands(parts[at], parts[at + 1], 0),
        leader(layer, roles)),
      h("div.entropy", layer.uncertainty.toFixed(2), meter(layer.uncertainty / most))));
  const title = "Layer Uncertainty: the entropy of the neighbours' classes, in nats";
  const head = h("div.head", h("span", "Layer"), h("span", `Classes of the ${data.k} nearest`), h("span", { title }, "Uncertainty"));
  return h("section.flow", head, rows);
}

/** A row of neighbours. `subject` is what they are the neighbours of. */
function neighbours({ rows, distances }, roles, subject, layer) {
  return h("div.neighbours", rows.map((number, rank) => {
    const row = data.rows[number];
    const distance = distances[rank];
    return h(`button.neighbour${row.flagged ? ".suspect" : ""}`,
      { onclick: () => lookCloser(row, roles, subject, `Distance ${distance} at ${data.layers[layer]}`) },
      sample(row),
      chip(row.label, roles),
      h("span.facts", h("span", { title: row.id }, h("bdi", `#${row.id}`)), h("span", distance.toPrecision(3))),
      row.flagged && h("span.flag", { title: "This row's own label looks wrong" }, "⚑"));
  }));
}

function grid(entry, roles) {
  const head = h("div.head", `The ${entry.layers[0].rows.length} nearest training rows: label, id, distance →`);
  const rows = entry.layers.map((layer, at) =>
    h("div.line", h("div.name", data.layers[at]), neighbours(layer, roles, entry, at)));
  return h("section.grid", head, h("div.scroller", rows));
}

function auditVerdict(row) {
  if (row.suspicion === undefined) return "Its label was not audited.";
  const verdict = row.flagged ? "⚑ Its label looks wrong" : "The audit does not flag its label";
  const hint = row.suggested === row.label ? "" : `; its neighbours suggest “${data.classes[row.suggested]}”`;
  return `${verdict} (suspicion ${row.suspicion.toFixed(2)})${hint}.`;
}

function lookCloser(row, roles, subject, where) {
  const beside = sample(subject) && h("figure", h("figcaption", `Compared with #${subject.id}`), sample(subject));
  $("closer").replaceChildren(h("div",
    h("div.top", h("h3", `Training row #${row.id}`), h("button", { onclick: () => $("closer").close() }, "Close")),
    h("div.pair", h("figure", h("figcaption", "Labelled ", chip(row.label, roles)), sample(row)), beside),
    h("p", `${where}. ${auditVerdict(row)}`),
    !embedded && corrector(row)));
  $("closer").showModal();
}

function figures(entry, roles) {
  const figure = (name, ...value) => h("div", h("dt", name), h("dd", ...value));
  const few = entry.set?.slice(0, 6).map((label) => chip(label, roles));
  return h("dl",
    figure("Model's answer", chip(entry.class, roles), h("small", `softmax ${percent(entry.softmax)}`)),
    figure("Error probability", h("strong", percent(entry.error))),
    figure("Second opinion", chip(entry.second, roles)),
    entry.truth !== undefined &&
      figure("True label", chip(entry.truth, roles), h("small", isWrong(entry) ? "✗ model wrong" : "✓ model right")),
    few && figure("Prediction set", few.length ? few : "empty", entry.set.length > 6 && h("small", `and ${entry.set.length - 6} more`)),
    figure("Like training data?", entry.unlike ? "no" : "yes", h("small", `p = ${entry.p.toPrecision(2)}`)));
}

function evidence(entry) {
  const roles = rolesOf(entry);
  const summary = h("div.summary", sample(entry), h("div",
    h("h2", `Input #${entry.id}`, verdicts(entry)),
    figures(entry, roles)));
  if (!entry.layers) {
    const scope = `The evidence is here for the ${data.doubtful} most doubtful predictions only.`;
    return [summary, h("p.note", `${scope} To see this one's, make a report on fewer inputs.`)];
  }
  const legend = h("p.key",
    lettered && roles.map((label, role) => h("span", h(`span.chip.role${role}`, LETTERS[role]), ` ${data.classes[label]}`)),
    data.classes.length > roles.length && h("span", h("span.chip.role-1", "\u2002"), " other"),
    h("span", h("span.change", "⇄ change"), " another class takes the lead"),
    data.audit && h("span", h("span.flag", "⚑"), " label looks wrong"));
  return [
    summary,
    h("p.sentence", entry.sentence),
    h("p.diagnosis", entry.diagnosis),
    legend,
    h("div.trace", flow(entry, roles), grid(entry, roles)),
  ];
}
