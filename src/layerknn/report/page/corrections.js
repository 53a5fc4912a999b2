// The labels that the reviewer has changed, by training id. They outlast a reload.

const storageKey = `layerknn corrections ${data.revision}`;
const corrections = new Map(remembered((storage) => JSON.parse(storage.getItem(storageKey))));

/** A browser may refuse storage, as in a notebook's sandbox. Then corrections last while open. */
function remembered(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function correct(row, label) {
  if (label === row.label) corrections.delete(row.id);
  else corrections.set(row.id, label);
  remembered((storage) => storage.setItem(storageKey, JSON.stringify([...corrections])));
  showCorrections();
}

function showCorrections() {
  $("download").hidden = !corrections.size;
  $("download").textContent = `Download ${corrections.size} correction${corrections.size > 1 ? "s" : ""}`;
  for (const control of document.querySelectorAll(".corrector")) control.refresh();
}

/** The controls that give a training row another label. */
function corrector(row) {
  const current = () => corrections.get(row.id) ?? row.label;
  const option = (label) => new Option(data.classes[label], label);
  const choice = h("select", { ariaLabel: `Label of ${row.id}` });
  // A hundred lists of a thousand classes are slow to make, so each is filled when it is used.
  choice.onpointerdown = choice.onfocus = () => {
    if (choice.length === data.classes.length) return;
    choice.replaceChildren(...data.classes.map((_, label) => option(label)));
    choice.value = current();
  };
  choice.onchange = () => correct(row, Number(choice.value));
  const suggests = row.suggested !== undefined && row.suggested !== row.label;
  const take = h("button.take", { onclick: () => correct(row, row.suggested) }, "Take suggestion");
  const undo = h("button.undo", { onclick: () => correct(row, row.label) }, "✓ Corrected · undo");
  function refresh() {
    if (choice.length < data.classes.length) choice.replaceChildren(option(current()));
    choice.value = current();
    undo.hidden = !corrections.has(row.id);
    take.hidden = !suggests || !undo.hidden;
  }
  refresh();
  return h("div.corrector", { refresh }, choice, take, undo);
}

/** An apostrophe keeps a spreadsheet from running a cell. `layerknn relabel` takes it off. */
function cell(text) {
  const guard = /^(\s*[=+\-@]|['\t\r])/.test(text) ? "'" : "";
  return `"${guard}${text.replaceAll('"', '""')}"`;
}

function download() {
  const lines = [...corrections].map(([id, label]) => `${cell(id)},${cell(data.spellings[label])}\r\n`);
  // Without the byte order mark, Excel misreads UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeffid,label\r\n", ...lines], { type: "text/csv" }));
  h("a", { href, download: "corrections.csv" }).click();
}
