// The rollouts by step and group: a list of groups, and the chosen one in full.

const GROUPS_PER_PAGE = 50;
const differs = (group) => group.low < group.high;
const NEEDS_REWARD = true;
const FILTERS = [
  ["All", () => true],
  ["Above their group", ({ reward }, group) => reward != null && differs(group) && reward > group.mean, NEEDS_REWARD],
  ["Below their group", ({ reward }, group) => reward != null && differs(group) && reward < group.mean, NEEDS_REWARD],
  ["In groups that differ", (_, group) => differs(group), NEEDS_REWARD],
  ["In tied groups", (_, group) => group.low === group.high, NEEDS_REWARD],
  ["With a hint", (rollout) => rollout.hinted],
  ["With feedback", (rollout) => rollout.feedback, NEEDS_REWARD],
  ["Truncated", (rollout) => rollout.truncated],
  ["Unscored", (rollout) => rollout.reward == null, NEEDS_REWARD],
  ["In replaced groups", (rollout) => rollout.update == null, NEEDS_REWARD],
  ["With token colours", (rollout) => rollout.detail?.marks.length],
];
const ORDERS = [
  ["Latest first", (a, b) => b.step - a.step],
  ["Earliest first", (a, b) => a.step - b.step],
  ["Lowest reward", (a, b) => (a.mean ?? Number.MAX_VALUE) - (b.mean ?? Number.MAX_VALUE), NEEDS_REWARD],
  ["Highest reward", (a, b) => (b.mean ?? -Number.MAX_VALUE) - (a.mean ?? -Number.MAX_VALUE), NEEDS_REWARD],
];
const offered = (entries, run) =>
  entries.flatMap(([label, , needsReward], index) => (needsReward && !run.rewarded ? [] : [[index, label]]));

/** The groups with a rollout that passes the filters, each with those that do. */
function matching(run, pattern) {
  const [from, to] = [state.from ? Number(state.from) : -Infinity, state.to ? Number(state.to) : Infinity];
  const [, passes] = FILTERS[state.filter];
  const mentions = ({ text, feedback }) => pattern.test(text) || pattern.test(feedback);
  const found = [];
  for (const group of groupsOf(run)) {
    if (group.step < from || group.step > to) continue;
    const all = !pattern || pattern.test(group.prompt);
    const shown = group.rollouts.filter((rollout) => passes(rollout, group) && (all || mentions(rollout)));
    if (shown.length) found.push({ group, shown });
  }
  return found.sort((a, b) => ORDERS[state.order][1](a.group, b.group));
}

/** What the teacher read, whole, with the part up to the end of the prompt greyed and scrolled out of the way. */
function hintBox({ detail }, prompt) {
  const title = el("h4", {}, "The teacher read");
  if (!detail?.hint) return [title, el("small", {}, "Its text is not on this page.")];
  const ending = prompt.split("\n").pop().replace(/^user: /, "");
  const at = ending ? detail.hint.indexOf(ending) : -1;
  const cut = at < 0 ? 0 : at + ending.length + detail.hint.slice(at + ending.length).search(/\S|$/);
  const rest = el("span", {}, detail.hint.slice(cut));
  const box = el("div.text.bounded.hint", {}, el("span.quiet", {}, detail.hint.slice(0, cut)), rest);
  requestAnimationFrame(() => {
    box.scrollTop = rest.offsetTop;
    if (box.scrollHeight > box.clientHeight) title.append(el("small", {}, "scroll for all of it"));
  });
  return [title, box];
}

function rolloutCard(rollout, group, lenses, pattern) {
  const fact = (name, value) => el("span.fact", {}, `${name} `, el("b", {}, value));
  const facts = [
    el("span.ordinal", {}, `#${rollout.index + 1}`),
    group.run.rewarded && fact("reward", figure(rollout.reward)),
    rollout.parts.map(([name, value]) => fact(name, figure(value))),
    rollout.advantage != null && fact("advantage", signed(rollout.advantage)),
    fact("tokens", whole(rollout.length)),
    rollout.update > 0 && fact("update", whole(rollout.update)),
    rollout.truncated && chip("truncated"),
    rollout.update == null && chip("replaced, not trained on"),
  ];
  const completion = rollout.detail?.tokens.length
    ? tokenLines(rollout.detail, lenses, pattern)
    : el("div.text.bounded", {}, marked(rollout.text, pattern));
  const told = [
    rollout.feedback && [el("h4", {}, "Feedback"), el("div.text.bounded.feedback", {}, marked(rollout.feedback, pattern))],
    rollout.hinted && hintBox(rollout, group.prompt),
  ].filter(Boolean);
  const own = el("div.own", {}, el("header", {}, facts), completion);
  return el("article.rollout", {}, own, told.length > 0 && el("aside", {}, told));
}

function groupView({ group, shown }, lenses, pattern) {
  const some = shown.length < group.rollouts.length ? `${shown.length} of ` : "";
  const mean = group.run.rewarded ? `, mean reward ${figure(group.mean)}` : "";
  const about = some + counted(group.rollouts.length, "rollout") + mean;
  const step = `--steps ${group.step} ${group.step}`;
  return [
    el(
      "header",
      {},
      el("h2", {}, `Step ${group.step}, group ${group.group}`, el("small", {}, about)),
      group.prompt ? el("div.prompt.bounded", {}, marked(group.prompt, pattern)) : el("small", {}, "The prompt's text was not logged."),
      !group.details && note(`This group's tokens are not on this page. To see them, run tutelage view with ${step}.`),
    ),
    shown.map((rollout) => rolloutCard(rollout, group, lenses, pattern)),
  ];
}

/** A bar for each rollout, as high as its reward within the run's range. */
function rewardBars(group, [low, high]) {
  const bar = ({ reward }) =>
    el(reward == null ? "i.unscored" : "i", { style: { "--share": low < high ? ((reward ?? low) - low) / (high - low) : 0 } });
  return el("span.bars", { "aria-hidden": "true" }, group.rollouts.slice(0, 16).map(bar));
}

function thinning(run) {
  const { logged, steps } = run.rollouts;
  const total = (groups) => groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  const [kept, detailed] = [total(groupsOf(run)), total(groupsOf(run).filter((group) => group.details))];
  if (detailed === logged) return null;
  const scope = steps ? `With --steps ${steps.join(" ")}` : "To stay quick";
  return note(
    `${scope}, this page has the text of ${whole(kept)} of the ${counted(logged, "logged rollout")}, and the tokens and ` +
      `hints of ${whole(detailed)}. It takes whole groups: the first of every step, then the second, and so on. ` +
      "For more of some steps, run tutelage view with --steps FIRST LAST.",
  );
}

class Browser {
  constructor(run) {
    this.run = run;
    this.range = extent(groupsOf(run).flatMap((group) => (group.mean == null ? [] : [group.low, group.high])));
    this.list = el("div.groups", { role: "listbox", "aria-label": "Groups", onkeydown: (event) => this.key(event) });
    this.view = el("section.card.group");
    this.count = el("p.count", { role: "status" });
    this.legend = el("div.key");
    this.pages = pager(GROUPS_PER_PAGE, (page) => this.select(page * GROUPS_PER_PAGE));
    this.body = el("div.browser", {}, el("div.card.index", {}, this.list, this.pages.node), this.view);
  }

  filter() {
    this.pattern = searchPattern(state.query);
    this.found = matching(this.run, this.pattern);
    const rollouts = this.found.reduce((sum, { shown }) => sum + shown.length, 0);
    fill(this.count, `${counted(rollouts, "rollout")} in ${counted(this.found.length, "group")}`);
    this.select(Math.max(0, this.found.findIndex(({ group }) => group.id === state.group)));
  }

  select(index, focus = false) {
    this.index = index;
    const chosen = this.found[index];
    const page = Math.floor(index / GROUPS_PER_PAGE);
    const top = this.list.scrollTop;
    fill(this.list, this.pages.slice(this.found, page).map((entry, at) => this.option(entry, page * GROUPS_PER_PAGE + at)));
    this.list.scrollTop = top;
    const all = [...lensesOf(this.run), SURPRISE];
    const lenses = all.filter((lens) => (state.lens === "pushes" ? lens.name === "push" : lens.id === state.lens));
    fill(this.legend, tokenKey(lenses));
    hideTip();
    fill(this.view, chosen ? groupView(chosen, lenses, this.pattern) : empty("No rollout matches."));
    this.list.parentNode.hidden = !chosen;
    if (!chosen) return;
    choose({ group: chosen.group.id });
    const option = this.list.children[index % GROUPS_PER_PAGE];
    const lowest = option.offsetTop + option.offsetHeight - this.list.clientHeight;
    this.list.scrollTop = clamp(top, lowest, option.offsetTop);
    if (focus) option.focus({ preventScroll: true });
    if (focus && this.body.getBoundingClientRect().top < 0) this.body.scrollIntoView();
  }

  option({ group }, index) {
    const selected = index === this.index;
    const attributes = { role: "option", "aria-selected": `${selected}`, tabindex: selected ? 0 : -1 };
    return el(
      "div.option",
      { ...attributes, onclick: () => this.select(index, true) },
      el("span.where", {}, el("b", {}, `Step ${group.step}`), ` \u00b7 ${group.group}`),
      this.run.rewarded && [rewardBars(group, this.range), el("span.mean", {}, figure(group.mean, 2))],
      el("span.gist", {}, (group.prompt.split("\nuser: ").pop() || group.rollouts[0].text).slice(0, 120)),
    );
  }

  key(event) {
    const index = stepped(event, this.index, this.found.length, "ArrowUp", "ArrowDown");
    if (index !== null) this.select(index, true);
  }
}

function rollouts() {
  const switchRun = () => showTab("rollouts", true).querySelector("[name=run]").focus();
  const runMenu = menu("Run", "run", runs.map((run, index) => [index, run.name]), switchRun);
  const run = runs[state.run];
  if (!groupsOf(run).length) {
    return [runs.length > 1 && el("div.toolbar", {}, runMenu), thinning(run), empty("There are no rollouts to show.")];
  }
  const browser = new Browser(run);
  const filter = () => {
    state.group = null;
    browser.filter();
  };
  const lenses = [...lensesOf(run), SURPRISE].map(({ id, label }) => [id, label]);
  if (lensesOf(run).some((lens) => lens.name === "push")) lenses.unshift(["pushes", "Every signal"]);
  const [first, last] = extent(groupsOf(run).map((group) => group.step));
  const toolbar = el(
    "div.toolbar",
    {},
    input("Search", "query", { type: "search", placeholder: "Prompts, completions and feedback" }, filter),
    runs.length > 1 && runMenu,
    input("From step", "from", { type: "number", min: 0, placeholder: first }, filter),
    input("To step", "to", { type: "number", min: 0, placeholder: last }, filter),
    menu("Show", "filter", offered(FILTERS, run), filter),
    menu("Order", "order", offered(ORDERS, run), filter),
    menu("Colour by", "lens", lenses, () => browser.select(browser.index)),
  );
  browser.filter();
  return [toolbar, thinning(run), el("div.status", {}, browser.count, browser.legend), browser.body];
}

function openStep(step) {
  choose({ from: `${step || ""}`, to: `${step || ""}`, query: "", filter: 0, group: null });
  showTab(step ? "rollouts" : "answers", true).querySelector("[aria-selected=true]")?.focus({ preventScroll: true });
  scrollTo(0, 0);
}
