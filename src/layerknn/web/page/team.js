// The team's personal links, which a lead makes and revokes.

const refreshLinks = async () => update({ links: await ask("links") });

function showLink(name, token) {
  const link = h("input", { value: `${location.origin}${location.pathname}?token=${token}`, readOnly: true, ariaLabel: "The link" });
  const said = h("span.saved", { role: "status" });
  // Only a page on this machine or behind TLS has a clipboard.
  const copy = navigator.clipboard && h("button.primary", { onclick: () => navigator.clipboard.writeText(link.value).then(() => (said.textContent = "✓ Copied")) }, "Copy");
  const isLocal = ["localhost", "127.0.0.1", "[::1]"].includes(location.hostname);
  const box = dialog(`The link for ${name}`, "link", link, h("div.buttons", copy, said),
    h("p", "Give it to this person alone. It is not stored, so it cannot be shown again."),
    isLocal && h("p.quiet", "This address works on the server itself, and through an SSH tunnel to this port. Behind a proxy, open the app there to make the link."));
  box.hasWork = () => true;
  link.focus();
  link.select();
}

function makeLink(earlier) {
  const name = nameInput(earlier?.name, { readOnly: Boolean(earlier) });
  const lead = h("input", { type: "checkbox", checked: earlier?.role === "lead" });
  const content = [
    field("Name, which is stored with their answers", name),
    h("label", lead, " A lead, who also settles disputes, changes classes and training labels, runs “learn” and makes links"),
    h("p.quiet", "Any earlier link of this person stops working."),
  ];
  formDialog(earlier ? `A new link for ${earlier.name}` : "Add a reviewer", "link-form", content, "Make the link", async () => {
    const { token } = await ask("links/make", { name: name.value, lead: lead.checked });
    return () => (showLink(name.value.trim(), token), sync());
  });
}

function revokeLink({ name, revoked }) {
  if (revoked) return;
  const effect = h("p", name === data.name ? "This is your own link, so you will be locked out at once." : "They are locked out at once. Their answers stay.");
  formDialog(`Revoke the link of ${name}?`, "link-form", effect, "Revoke it", async () => {
    await ask("links/revoke", { name });
    return sync;
  });
}

function drawTeam() {
  const row = (link) => listRow("named", link.name, link,
    h("p", h("b", h("bdi", link.name)), h("small", ` ${link.role}`)),
    link.revoked ? h("p.warning", "Revoked") : h("p.quiet", `Link made ${moment(link.made)}`),
    h("div.buttons.ways", action("Enter", "New link…", () => makeLink(link)), !link.revoked && action("d", "Revoke…", () => revokeLink(link))));
  redrawRows($("links"), state.links, () => state.links && (state.links.length ? state.links.map(row) : h("li.note", "Nobody has a personal link yet.")));
}

const startTeam = () => fill($("team-add"), action("+", "Add a reviewer…", () => makeLink(), "button.primary"));

const teamView = {
  forLeads: true,
  open: () => sync(),
  draw: drawTeam,
  refresh: refreshLinks,
  keys: [
    { keys: ["+"], text: "Add a reviewer", run: () => makeLink() },
    ...moveKeys($("links")),
    { keys: ["Enter"], text: "Make a new link for the marked person", run: onMarked($("links"), (link) => makeLink(link)) },
    { keys: ["d"], text: "Revoke the marked link", run: onMarked($("links"), revokeLink) },
  ],
};
