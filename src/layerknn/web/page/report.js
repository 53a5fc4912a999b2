// Puts the report together.

function startOverview() {
  const open = (entry) => {
    setFilters({}, entry.index);
    location.hash = "review";
  };
  fill($("glimpse"), data.queue.slice(0, 4).map((entry) => item(entry, () => open(entry))));
  for (const link of document.querySelectorAll("[data-verdict], [data-class]")) link.onclick = () => setFilters(link.dataset);
}

layOutFor([...data.queue, ...data.rows]);
startPredictions();
if (embedded) {
  startViews({ review: { keys: predictionKeys } });
} else {
  startOverview();
  startDecisions();
  startCorrections(() => [
    h("p", "Download them, and apply them with ", h("code", "layerknn relabel RUN corrections.csv"),
      ". The detector's guarantees are then void until it is calibrated again."),
    h("button.primary", { id: "download", onclick: downloadCorrections }, `Download ${counted(corrections.size, "correction")}`),
  ]);
  startViews({
    overview: {},
    review: { open: scrollToPlace, keys: [...cardKeys(reportDesk), ...predictionKeys] },
    audit: { open: () => $("audit-scope").textContent || drawAudit(data), keys: auditKeys },
  });
}
