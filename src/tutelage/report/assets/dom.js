// Elements, controls and numbers. The scripts share one scope, in the order that page.py lists them.

// Characters that are invisible or would reorder the text around them.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const visible = (text) => text.replace(UNSEEN, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** `el("p.note", {title}, ...children)`. Strings become text nodes: nothing on this page is ever parsed as HTML. */
function el(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const [key, part] of Object.entries(value)) node.style.setProperty(key, part);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child) node.append(typeof child === "string" ? visible(child) : child);
  }
  return node;
}

/** Text with the matches of `pattern` marked. */
function marked(text, pattern) {
  return pattern ? text.split(pattern).map((part, index) => (index % 2 ? el("mark", {}, part) : part)) : text;
}

const searchPattern = (query) => (query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null);

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const whole = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const minus = (text) => text.replace(/^-/, "\u2212");

function figure(value, digits = 3) {
  if (value == null) return "\u2013";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e9)) return minus(Number(value.toPrecision(digits)).toExponential());
  return minus(size >= 10 ** digits ? whole(Math.round(value)) : String(Number(value.toPrecision(digits))));
}

const signed = (value, format = figure) => (value > 0 ? "+" : "") + format(value);

// What the reader has chosen. It lives in the history entry, so that it survives a reload.
const state = { ...history.state };
const remember = () => history.replaceState(state, "");
let remembering;

function choose(changes) {
  Object.assign(state, changes);
  clearTimeout(remembering);
  remembering = setTimeout(remember, 400); // Safari refuses more frequent writes.
}

const field = (label, control) => el("label.field", {}, el("span", {}, label), control);

/** A menu of [value, label] pairs that sets `state[key]`. */
function menu(label, key, options, changed, fallback = options[0][0]) {
  if (!options.some(([value]) => value === state[key])) state[key] = fallback;
  const onchange = (event) => {
    choose({ [key]: options[event.target.selectedIndex][0] });
    changed();
  };
  const entries = options.map(([value, text]) => el("option", { selected: value === state[key] }, text));
  return field(label, el("select", { name: key, onchange }, entries));
}

function input(label, key, attributes, changed) {
  const oninput = (event) => {
    choose({ [key]: event.target.value });
    changed();
  };
  return field(label, el("input", { name: key, ...attributes, value: state[key] ?? attributes.value, oninput }));
}

/** Previous and next. It stays in place while its pages change, so that it keeps the focus. */
function pager(size, turned) {
  let page = 0;
  let pages = 1;
  const button = (label, sign, by) => {
    const onclick = () => page + by >= 0 && page + by < pages && turned(page + by);
    return el("button", { "aria-label": label, onclick }, sign);
  };
  const [back, where, on] = [button("Previous page", "\u2039", -1), el("span"), button("Next page", "\u203a", 1)];
  const node = el("div.pager", {}, back, where, on);
  const slice = (items, wanted) => {
    pages = Math.max(1, Math.ceil(items.length / size));
    page = clamp(wanted, 0, pages - 1);
    fill(where, `${whole(page + 1)} / ${whole(pages)}`);
    back.setAttribute("aria-disabled", page === 0);
    on.setAttribute("aria-disabled", page === pages - 1);
    node.hidden = pages === 1;
    return items.slice(page * size, (page + 1) * size);
  };
  return { node, slice };
}

/** Where an arrow key, Home or End leads among `count` things, or null for another key. */
function stepped(event, index, count, back = "ArrowLeft", on = "ArrowRight") {
  const next = { [back]: index - 1, [on]: index + 1, Home: 0, End: count - 1 }[event.key];
  if (next === undefined || event.altKey || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  return clamp(next, 0, count - 1);
}

const empty = (sentence) => el("p.empty", {}, sentence);
const note = (sentence) => el("p.note", {}, sentence);
const chip = (text, kind = "plain") => el(`span.chip.${kind}`, {}, text);
