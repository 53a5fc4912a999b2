// The training rows behind a prediction, and the flow of their vote through the layers.
// An entry names training rows by their number in `entry.pool`, or else in `data.rows`.

const LETTERS = "ABCD";

// What stands for a class where its name has no room. Digits stand for themselves.
const lettered = () => data.classes.some((name) => name.length > 1);

/** The classes that get a colour: the model's answer, then its rivals. */
function rolesOf(entry) {
  const offered = entry.choices?.map((choice) => choice.class) ?? [];
  return distinct([entry.class, entry.second, ...offered]).slice(0, LETTERS.length);
}

function auditVerdict(row) {
  if (row.suspicion === undefined) return "";
  const verdict = row.flagged ? "⚑ Its label looks wrong" : "The audit does not flag its label";
  const hint = suggests(row) ? `; it looks more like “${editor.rows.name(row.suggested)}”` : "";
  return `${verdict} (suspicion ${row.suspicion.toFixed(2)})${hint}.`;
}

/** A training row beside `subject`, the input or row that it is a neighbour of. */
function lookCloser(row, roles, subject, where) {
  const corrects = data.repository && data.lead !== false && !row.removed;
  const box = dialog(`Training row #${row.id}`, "closer",
    h("div.pair",
      h("figure", h("figcaption", "Labelled ", editor.rows.chip(row.label, roles)), wholeSample(row, subject)),
      hasSample(subject) && h("figure", h("figcaption", `Compared with #${subject.id}`), wholeSample(subject, row))),
    h("p", [where, auditVerdict(row), row.removed && "This row is no longer stored."].filter(Boolean).join(" ")),
    corrects && h("section.training",
      h("h3", "Is this training row's label wrong?"),
      h("p.quiet", `This corrects the training data. It is not an answer for #${subject.id}.`),
      corrector(row)));
  if (corrects) box.keys = correctionKeys(() => row);
}

/** A training row as a tile that opens it. */
function tile(row, roles, subject, where, ...facts) {
  const onclick = () => lookCloser(row, roles, subject, where);
  return h(`div.tile${row.flagged ? ".suspect" : ""}`,
    h("button.neighbour", { onclick, title: `Training row #${row.id}` },
      sample(row, subject) ?? (facts.length < 2 && h("span.sample.missing", `#${row.id}`)),
      facts,
      row.flagged && h("span.flag", { title: "This row's own label looks wrong" }, "⚑"),
      pendingMark(row)),
    playButton(row));
}

/** One layer's nearest rows. `subject` is what they are the neighbours of. */
function neighbours({ rows, distances }, pool, roles, subject, layer) {
  return h("div.neighbours", rows.map((number, rank) => {
    const [row, distance] = [pool[number], distances[rank]];
    return tile(row, roles, subject, `Its distance is ${distance} at ${layer}.`,
      editor.rows.chip(row.label, roles),
      h("span.facts", h("span", h("bdi", `#${row.id}`)), h("span", distance.toPrecision(3))));
  }));
}

/** Where each role's part of a layer's bar starts and ends, from 0 to 1. The last is the rest. */
function segments(layer, roles, k) {
  const shares = new Map(layer.shares);
  const counts = roles.map((label) => shares.get(label) ?? 0);
  counts.push(k - counts.reduce((sum, count) => sum + count));
  let end = 0;
  return counts.map((count, place) => ({ role: place < roles.length ? place : -1, count, start: end, end: (end += count / k) }));
}

/** Half of the bands between two layers' bars: the upper from y = 0 to 1, the lower from 1 to 2. */
function bands(above, below, half) {
  const paths = (above && below ? above : []).map((a, place) => {
    const b = below[place];
    const down = `M${a.start} 0C${a.start} 1 ${b.start} 1 ${b.start} 2`;
    return svg("path", { class: `role${a.role}`, d: `${down}H${b.end}C${b.end} 1 ${a.end} 1 ${a.end} 0Z` });
  });
  return h("div", svg("svg", { viewBox: `0 ${half} 1 1`, preserveAspectRatio: "none", "aria-hidden": true }, ...paths));
}

function bar(layer, parts, roles) {
  const title = layer.shares.map(([label, count]) => `${count} × ${nameOf(label)}`).join("\n");
  const pieces = parts.filter((part) => part.count).map(({ role, count, start, end }) => {
    const name = role < 0 ? "other" : nameOf(roles[role]);
    const short = role < 0 ? "" : lettered() || name.length > 1 ? LETTERS[role] : name;
    const texts = [`${name} ×${count}`, `${short} ×${count}`, short];
    return h(`span.role${role}`, { style: `width: ${100 * (end - start)}%` }, texts.find((text) => text.length <= 22 * (end - start)));
  });
  return h("div.bar", { title, role: "img", ariaLabel: title }, pieces);
}

function flow({ layers, names, k }, roles) {
  const parts = layers.map((layer) => segments(layer, roles, k));
  const most = Math.log(Math.max(2, Math.min(k, data.classes.length)));
  const rows = layers.map((layer, at) => {
    const [leader, votes] = layer.shares[0];
    return h("div.layer",
      h("div.name", breakable(names[at]), layer.changed && h("span.change", "⇄ change")),
      h("div.stream", bands(parts[at - 1], parts[at], 1), bar(layer, parts[at], roles), bands(parts[at], parts[at + 1], 0),
        !roles.includes(leader) && h("span.leader", "led by ", breakable(nameOf(leader)), ` ×${votes}`)),
      h("div.entropy", layer.uncertainty.toFixed(2), meter(layer.uncertainty / most)));
  });
  const title = "Layer Uncertainty: the entropy of the neighbours' classes, in nats";
  return h("section.flow", h("div.head", h("span", "Layer"), h("span", `Classes of the ${k} nearest`), h("span", { title }, "Uncertainty")), rows);
}

/** The layer-by-layer view of `entry`. `given` has its sentence and layers. */
function layerView(entry, given) {
  const trace = { names: data.layers, k: data.k, pool: data.rows, ...given };
  const roles = rolesOf(entry);
  const lines = trace.layers.map((layer, at) =>
    h("div.line", h("h4.name", breakable(trace.names[at])), neighbours(layer, trace.pool, roles, entry, trace.names[at])));
  return [
    h("div.reminder", data.repository && sample(entry), h("p.sentence", trace.sentence)),
    trace.diagnosis && h("p.diagnosis", trace.diagnosis),
    h("p.key",
      roles.map((label, role) => (lettered() || label === UNKNOWN) && h("span", h(`span.chip.role${role}`, LETTERS[role]), " ", breakable(nameOf(label)))),
      data.classes.length > roles.length && h("span", h("span.chip.role-1", "\u2002"), " other"),
      trace.layers.some((layer) => layer.changed) && h("span", h("span.change", "⇄ change"), " another class takes the lead"),
      h("span.quiet", "Uncertainty is 0 where all neighbours have one class."),
      data.audit && h("span", h("span.flag", "⚑"), " label looks wrong")),
    h("div.trace", { style: `--layers: ${lines.length}` },
      flow(trace, roles),
      h("section.grid", h("div.head", `The ${trace.layers[0].rows.length} nearest training rows: label, id, distance`), lines)),
  ];
}
