// What each run was started with. Settings in which the runs differ come first.

function settings() {
  const tables = runs.map((run) => new Map(run.settings));
  const names = [...new Set(tables.flatMap((table) => [...table.keys()]))];
  const differs = (name) => new Set(tables.map((table) => table.get(name))).size > 1;
  const row = (name) =>
    el("tr", {}, el("th", { scope: "row" }, name), tables.map((table) => el("td", {}, table.get(name) ?? figure(null))));
  const section = (title, chosen) => {
    const head = el("thead", {}, el("tr", {}, el("th", {}, "Setting"), runs.map((run) => el("th", {}, runLabel(run)))));
    const table = el("table.settings", {}, head, el("tbody", {}, chosen.map(row)));
    return chosen.length > 0 && el("section", {}, el("h2", {}, title), el("div.card.scrolls", {}, table));
  };
  return [
    section("Different", names.filter(differs)),
    section(runs.length > 1 ? "The same" : "Settings", names.filter((name) => !differs(name))),
  ];
}
