// What the queue shows of a pool that is being labelled. The server learns between its rounds.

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

/** As `withoutItem`, if the pool has something to say. */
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
