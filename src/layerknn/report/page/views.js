// Switches between the views, and gives each its keys.

const KEYS = { overview: {}, review: queueKeys, audit: auditKeys };
let view;

function show(wanted) {
  view = Object.hasOwn(KEYS, wanted) ? wanted : "overview";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${view}` ? "page" : null;
  if (view === "audit") startAudit();
  scrollTo(0, 0);
}

function startOverview() {
  const open = (at) => {
    resetFilters({});
    location.hash = "review";
    select(at);
  };
  $("glimpse").append(...data.queue.slice(0, 4).map((entry, at) => item(entry, () => open(at))));
  for (const link of document.querySelectorAll("[data-verdict], [data-class]")) {
    link.onclick = () => resetFilters(link.dataset);
  }
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("closer").open) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target === $("search"))) event.target.blur();
  } else if (Object.hasOwn(KEYS[view], event.key)) {
    event.preventDefault();
    KEYS[view][event.key]();
  }
};
$("closer").onclick = (event) => event.target === $("closer") && $("closer").close();

startQueue();
if (embedded) {
  show("review");
} else {
  startOverview();
  showCorrections();
  $("download").onclick = download;
  window.onhashchange = () => show(location.hash.slice(1));
  show(location.hash.slice(1));
}
