// The frame: title, tabs and theme. A tab is built when it is first shown.

const TABS = new Map([
  ["overview", ["Overview", overview]],
  ["answers", ["Held-out answers", answers]],
  ["rollouts", ["Rollouts", rollouts]],
  ["settings", ["Settings", settings]],
]);
const panels = new Map();
const tabs = new Map();

function showTab(id, afresh = false) {
  choose({ tab: id });
  history.replaceState(state, "", `#${id}`);
  hideTip();
  for (const [other, tab] of tabs) {
    tab.setAttribute("aria-selected", other === id);
    tab.tabIndex = other === id ? 0 : -1;
    panels.get(other).hidden = other !== id;
  }
  const panel = panels.get(id);
  return afresh || !panel.firstChild ? fill(panel, TABS.get(id)[1]()) : panel;
}

function tabList() {
  const ids = [...TABS.keys()];
  for (const [id, [title]] of TABS) {
    const attributes = { role: "tab", id: `tab-${id}`, "aria-controls": `panel-${id}`, onclick: () => showTab(id) };
    tabs.set(id, el("button", attributes, title));
    panels.set(id, el("div", { role: "tabpanel", id: `panel-${id}`, "aria-labelledby": `tab-${id}` }));
  }
  const onkeydown = (event) => {
    const index = stepped(event, ids.indexOf(state.tab), ids.length);
    if (index === null) return;
    showTab(ids[index]);
    tabs.get(ids[index]).focus();
  };
  return el("nav", { role: "tablist", onkeydown }, [...tabs.values()]);
}

function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => state.dark ?? system.matches;
  const apply = () => {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    for (const chart of charts) chart.plot?.redraw(false);
    return fill(button, isDark() ? "Light theme" : "Dark theme");
  };
  const onclick = () => {
    choose({ dark: !isDark() });
    apply();
  };
  const button = el("button", { onclick });
  system.addEventListener("change", apply);
  return apply();
}

function subtitle() {
  const progress = ({ finished, done, planned }) =>
    finished ? counted(done, "step") : `unfinished, at step ${whole(done)}${planned ? ` of ${whole(planned)}` : ""}`;
  if (runs.length > 1) return runs.map((run) => el("span", {}, runLabel(run), ` \u00b7 ${progress(run)}`));
  const [run] = runs;
  const facts = [run.model, run.signals.join(" + "), progress(run), counted(run.rollouts.logged, "rollout")];
  return facts.filter(Boolean).map((fact) => el("span", {}, fact));
}

function shortcut(event) {
  if (event.key === "Escape") hideTip();
  const search = panels.get(state.tab).querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
}

function showLinkedTab() {
  const id = location.hash.slice(1);
  showTab(TABS.has(id) ? id : "overview");
}

const title = runs.length > 1 ? `${runs.length} runs` : runs[0].name;
document.title = `${visible(title)} \u00b7 Tutelage`;
fill(
  document.getElementById("top"),
  el("div.title", {}, el("span.brand", {}, "Tutelage"), el("h1", {}, title), el("p.subtitle", {}, subtitle())),
  el("div.actions", {}, live && follower(), themeButton()),
  tabList(),
);
fill(document.getElementById("main"), [...panels.values()]);
addEventListener("keydown", shortcut);
addEventListener("hashchange", showLinkedTab);
showLinkedTab();
if (state.scroll) scrollTo(0, state.scroll);
choose({ scroll: 0 });
