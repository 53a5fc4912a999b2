// The parts of the status page that need a script: the groups' examples and the choice of a budget.

function groupCard(group, ...controls) {
  return h("li.group",
    h("p.buttons", h("span", h("b", `${counted(group.size, "input")} alike`), `, which ${data.who} mostly calls `, h("span.chip.role-1", breakable(group.name))), h("span.gap"), controls),
    h("div.neighbours", group.examples.map((entry) => h("div.tile",
      h("button.neighbour", { onclick: () => enlarge(entry), disabled: !hasSample(entry) }, sample(entry), h("span.facts", h("span", h("bdi", `#${entry.id}`)))),
      playButton(entry)))));
}

function startBudgetChoice({ curve, limit, calibrate }) {
  const [slider, points] = [$("budget-choice"), [...document.querySelectorAll(".offer")]];
  const distances = curve.map(([risk]) => Math.abs(risk - (limit ?? 0.05)));
  slider.value = distances.indexOf(Math.min(...distances));
  slider.oninput = () => {
    const [risk, share] = curve[slider.value];
    const budget = `${Number((100 * risk).toPrecision(3))}%`;
    points.forEach((point, at) => point.classList.toggle("chosen", at === Number(slider.value)));
    slider.ariaValueText = budget;
    if (share === 1) return fill($("budget-result"), "The labelled examples cannot prove a budget of ", h("b", budget), ", so people would review ", h("b", "every input"), ".");
    fill($("budget-result"), "With a budget of ", h("b", budget), ", people would review about ",
      h("b", `${thousands(Math.round(1000 * share))} of every 1,000 inputs`),
      risk === limit ? ". This is the budget in force." : [". To adopt it, add the path of a file of fresh, labelled inputs to this command: ", h("code", `${calibrate} --max-risk ${risk}`)]);
  };
  points.forEach((point, at) => (point.onclick = () => slider.oninput((slider.value = at))));
  slider.oninput();
}

function startStatus(found) {
  layOutFor(found.groups.flatMap((group) => group.examples));
  if ($("groups")) fill($("groups"), found.groups.map((group) => groupCard(group)));
  if ($("choose")) startBudgetChoice(found);
}
