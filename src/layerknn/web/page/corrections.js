// Changes to the labels of training rows. They wait in the browser until they are applied.

/** From a row's id to {label, was}, each as `numberOf` gives it. */
const corrections = new Shelf(`correction ${data.repository}`, refreshAll);

const pendingCorrections = () => [...corrections].map(([id, { label, was }]) => ({ id, label: labelOf(label), was: labelOf(was) }));

function correct(row, label) {
  if (same(label, row.label)) corrections.delete(row.id);
  else corrections.set(row.id, { label: numberOf(label), was: numberOf(row.label) });
  refreshAll();
}

const suggests = (row) => row.suggested !== undefined && !same(row.suggested, row.label);
const pickCorrection = (row) => editor.rows.pick(row, (label) => correct(row, label));

/** Says what a row's label is about to become, if anything. */
function pendingMark(row) {
  return live(h("span.pending"), () => corrections.has(row.id) && ["✎ to become ", breakable(editor.rows.name(labelOf(corrections.get(row.id).label)))]);
}

/** The controls that give a training row another label. None moves when it is used. */
function corrector(row) {
  const undo = action("u", "Undo", () => correct(row, row.label), "button.undo.live");
  undo.refresh = () => (undo.disabled = !corrections.has(row.id));
  undo.refresh();
  return h("div.corrector",
    h("div.buttons",
      suggests(row) && action("a", "Take suggestion", () => correct(row, row.suggested), "button.take"),
      action("c", "Another label", () => pickCorrection(row)),
      undo),
    h("p", { role: "status" }, pendingMark(row)));
}

function correctionKeys(current) {
  const withRow = (run) => () => current() && run(current());
  return [
    { keys: ["a"], text: "Take the suggested label", run: withRow((row) => suggests(row) && correct(row, row.suggested)) },
    { keys: ["c"], text: "Choose another label", run: withRow(pickCorrection) },
    { keys: ["u"], text: "Undo this row's correction", run: withRow((row) => correct(row, row.label)) },
  ];
}

function downloadCorrections() {
  downloadTable("corrections.csv", ["id", "label"], pendingCorrections().map(({ id, label }) => [id, editor.rows.spelling(label)]));
}

/** Makes the header's button list the pending changes, above `ending(dialog)`, which applies them. */
function startCorrections(ending) {
  live($("corrections"), () => {
    $("corrections").hidden = !corrections.size;
    return ["Training corrections ", h("b.count", thousands(corrections.size))];
  });
  $("corrections").onclick = () => {
    const change = ({ id, label, was }) =>
      h("li", h("span", h("b", `#${id}`), " ", editor.rows.chip(was), " → ", editor.rows.chip(label, [label])),
        h("button", { onclick: () => correct({ id, label }, label), ariaLabel: `Drop the correction of ${id}` }, "Drop"));
    const body = h("div.stack");
    const box = dialog("Pending changes to training labels", "changes", body);
    live(body, () => corrections.size
      ? [h("ul.pending-list", pendingCorrections().map(change)), ending(box)]
      : h("p", "None is left."));
  };
}
