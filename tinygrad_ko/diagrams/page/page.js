// Shows the views that assembly.py has laid out. All of the user's text is set as textContent.

const $ = (id) => document.getElementById(id);
const data = await unpacked($("data").textContent);
const MAX_FOUND = 50;
const HELP = [
  "Step forward and backward with ← and →. Click a module or a folded block to open it. Drag to pan, scroll to zoom.",
];

let view; // the one that is shown
let position; // in the view's captions; one past the last shows everything
let svg;
let wasDragged = false;

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return JSON.parse(await new Response(stream).text());
}

function element(tag, content = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...[content].flat());
  return made;
}

const all = (selector) => [...svg.querySelectorAll(selector)];
const row = (cells) => element("tr", cells);
const trailOf = (end) => (end ? [...trailOf(data.views[end.parent]), end] : []);

// Views

function show(next, chosen = -1) {
  view = next;
  const parsed = new DOMParser().parseFromString(data.layouts[view.layout], "image/svg+xml");
  $("stage").replaceChildren(parsed.documentElement);
  svg = $("stage").firstChild;
  svg.dataset.whole = svg.getAttribute("viewBox");
  view.boxes.forEach(prepareBox);
  view.groups.forEach(prepareGroup);
  $("notes").textContent = view.notes;
  $("notes").className = view.boxes.some((box) => box.blamed) ? "blamed" : "";
  showTrail();
  showPanel(view.panel);
  showOverlay();
  fit();
  $("slider").max = view.captions.length;
  goTo(view.captions.length);
  svg.querySelector(`.box-${chosen}`)?.focus();
}

function makeButton(node, item, onClick) {
  node.setAttribute("tabindex", 0);
  node.setAttribute("role", "button");
  node.setAttribute("aria-label", item.opens ? `Open ${item.title}` : item.title);
  node.classList.toggle("opens", Boolean(item.opens));
  node.addEventListener("click", () => {
    if (wasDragged) return;
    if (item.opens) show(data.views[item.opens[0][1]]);
    else onClick();
  });
}

function prepareBox(box, number) {
  // A shape is always shown. The other lines above a wire wait for their step.
  for (const text of all(`.wire-${number} .value`)) {
    text.classList.toggle("number", text.textContent.trim() !== box.shape);
  }
  const choose = () => svg.querySelector(`.box-${box.maker ?? number}`)?.focus();
  for (const wire of all(`.wire-${number}:not([class*="box-"])`)) wire.onclick = choose;
  const node = svg.querySelector(`.box-${number}`);
  if (!node || !box.panel) return;
  makeButton(node, box, choose);
  node.addEventListener("focus", () => {
    for (const other of all(".chosen")) other.classList.remove("chosen");
    node.classList.add("chosen");
    showPanel(box.panel, box.omitted);
  });
  if (!box.colours) return;
  node.querySelector(':is(path, polygon, ellipse):not([fill="none"])').classList.add("shape");
  for (const text of node.querySelectorAll("text:not([class])")) text.classList.add("label");
}

function prepareGroup(group, number) {
  for (const node of group.opens ? all(`.group-${number}`) : []) makeButton(node, group);
}

const opensThis = (item) => item.opens?.some(([, number]) => data.views[number] === view);

// The group or box of the parent view that opens this one.
function opener() {
  const parent = data.views[view.parent];
  return parent && [...parent.groups, ...parent.boxes].find(opensThis);
}

function showTrail() {
  const crumb = (each) => element("button", each.title, { onclick: () => show(each) });
  $("trail").replaceChildren(...trailOf(view).map(crumb));
  $("back").disabled = view.parent === null;
  const parts = opener()?.opens ?? [];
  $("part").replaceChildren(...parts.map(([label, number]) => new Option(label, number)));
  $("part").value = data.views.indexOf(view);
  $("part").hidden = parts.length < 2;
}

function goBack() {
  const parent = data.views[view.parent];
  if (parent) show(parent, parent.boxes.findIndex(opensThis));
}

function showOverlay() {
  const overlay = $("overlay").value;
  view.boxes.forEach((box, number) => {
    if (!box.colours) return;
    const [fill, label] = box.colours[overlay] ?? box.colours.none;
    svg.querySelector(`.box-${number}`).style.cssText = `--fill: ${fill}; --label: ${label}`;
  });
  const tick = ([text, fill, ink]) => element("span", text, { style: `background: ${fill}; color: ${ink}` });
  $("scale").replaceChildren(...(data.scales[overlay] ?? []).map(tick));
}

function switchOverlay() {
  const root = data.views[data.roots[$("overlay").value] ?? data.roots.forward];
  if (trailOf(view)[0] === root) showOverlay();
  else show(root);
}

// The panel

function showPanel(panel, isOmitted) {
  if (!panel) return $("panel").replaceChildren();
  const facts = panel.facts.map(([word, text]) => element("div", [element("dt", word), element("dd", text)]));
  const advice = isOmitted ? [element("p", "The page has no room for its inside. Draw it with open=.")] : [];
  const arrays = panel.arrays.map(([title, number]) => arraySection(title, data.arrays[number]));
  $("panel").replaceChildren(element("h2", panel.title), element("dl", facts), ...advice, ...arrays);
}

function arraySection(title, { text, rows, bars, ends }) {
  const parts = [element("h3", title), element("p", text)];
  if (rows) parts.push(element("table", rows.map((cells) => row(cells.map((x) => element("td", x))))));
  if (bars) {
    const height = (count) => (count ? Math.max(2, (100 * count) / Math.max(...bars)) : 0);
    const columns = bars.map((count) => element("div", [], { style: `height: ${height(count)}%` }));
    parts.push(element("div", columns, { className: "bars", role: "img", ariaLabel: "Histogram" }));
    parts.push(element("div", ends.map((end) => element("span", end)), { className: "ends" }));
  }
  return element("section", parts, { className: title.split(" ")[0] });
}

// The stepper

function goTo(wanted) {
  const end = view.captions.length;
  position = Math.max(0, Math.min(wanted, end));
  $("slider").value = position;
  const isStepping = position < end;
  $("caption").className = isStepping ? "stepping" : "";
  const backward = position - view.forward - 1; // negative during the forward pass
  const hidden = !(isStepping || $("numbers").checked);
  $("key").hidden = hidden;
  const mark = (selector, name, isOn) => {
    for (const node of all(selector)) node.classList.toggle(name, Boolean(isOn));
  };
  view.boxes.forEach((box, number) => {
    const isCurrent = backward < 0 ? box.isOp && box.value === position : box.turn && box.turn === backward;
    mark(`.box-${number}`, "current", isStepping && isCurrent);
    mark(`.box-${number}, .wire-${number}`, "later", box.value > position);
    mark(`.wire-${number}`, "no-value", hidden || box.value > position);
    mark(`.wire-${number}`, "no-gradient", hidden || box.gradient > backward);
    mark(`.share-${number}`, "no-gradient", hidden || box.turn > backward);
    if (isStepping && isCurrent) showPanel(box.panel);
  });
  showCaption(view.captions[position] ?? { heading: "", rows: [], remarks: HELP }, backward < 0);
}

function showCaption({ heading, rows, remarks }, isForward) {
  const classes = isForward ? ["slope", "", "", "", "slope"] : ["", "flow", "", "slope", "", "flow"];
  const cell = (text, column) => element("td", text, { className: classes[column] });
  const lines = rows.map((cells, n) => row(cells.map(n ? cell : (text) => element("th", text))));
  const sentences = remarks.map((remark) => element("p", remark));
  $("caption").replaceChildren(element("h2", heading), element("table", lines), ...sentences);
}

// From the finished picture, the next step is the start.
const stepOn = () => goTo(position === view.captions.length ? 0 : Math.min(position + 1, view.captions.length - 1));

// Search

function search() {
  const query = $("search").value.trim().toLowerCase();
  const found = [];
  for (const each of query ? data.views : []) {
    if (trailOf(each)[0] !== trailOf(view)[0]) continue;
    const entries = [[each, -1], ...each.boxes.map((box, number) => [box, number])];
    for (const [{ title, path, words }, number] of entries) {
      const names = [title, path].map((name) => name?.toLowerCase());
      const isMatch = title && `${names.join(" ")} ${words ?? ""}`.toLowerCase().includes(query);
      if (isMatch) found.push({ each, number, title: path || title, rank: names.includes(query) ? 0 : 1 });
    }
  }
  const buttons = found.sort((a, b) => a.rank - b.rank).slice(0, MAX_FOUND).map(({ each, number, title }) => {
    const place = element("small", trailOf(each).map((part) => part.title).join(" › "));
    const onclick = () => {
      $("found").hidden = true;
      $("search").blur();
      show(each, number);
    };
    return element("button", [title, place], { onclick });
  });
  $("found").replaceChildren(...(buttons.length ? buttons : [element("p", "Nothing has that name.")]));
  $("found").hidden = !query;
}

function onSearchKey(event) {
  const focused = event.target === $("search") ? undefined : event.target;
  const first = $("found").querySelector("button");
  if (event.key === "ArrowDown") (focused ? focused.nextSibling : first)?.focus();
  else if (event.key === "ArrowUp") (focused?.previousSibling ?? $("search")).focus();
  else if (event.key === "Enter") (focused ?? first)?.click();
  else if (event.key === "Escape") {
    $("found").hidden = true;
    event.target.blur();
  } else return;
  event.preventDefault();
}

// Pan and zoom

function fit() {
  svg.setAttribute("viewBox", svg.dataset.whole);
  zoom(Math.min(0.97, 1.9 / (svg.getScreenCTM()?.a || 1))); // a small graph is not blown up
}

function zoom(factor, event) {
  const box = svg.viewBox.baseVal;
  const middle = { x: box.x + box.width / 2, y: box.y + box.height / 2 };
  const pointer = event && new DOMPoint(event.clientX, event.clientY);
  const { x, y } = pointer ? pointer.matrixTransform(svg.getScreenCTM().inverse()) : middle;
  const corner = [x - (x - box.x) / factor, y - (y - box.y) / factor];
  svg.setAttribute("viewBox", [...corner, box.width / factor, box.height / factor].join(" "));
}

function pan(right, down) {
  const scale = svg.getScreenCTM().a;
  svg.viewBox.baseVal.x -= right / scale;
  svg.viewBox.baseVal.y -= down / scale;
}

function drag(start) {
  let last = start;
  wasDragged = false;
  const move = (event) => {
    wasDragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 4;
    if (!wasDragged) return;
    pan(event.clientX - last.clientX, event.clientY - last.clientY);
    last = event;
  };
  addEventListener("pointermove", move);
  addEventListener("pointerup", () => removeEventListener("pointermove", move), { once: true });
}

// Controls

const BUTTONS = {
  back: goBack,
  first: () => goTo(0),
  previous: () => goTo(position - 1),
  next: stepOn,
  last: () => goTo(view.captions.length),
  larger: () => zoom(1.25),
  smaller: () => zoom(0.8),
  fit,
  theme: () => document.documentElement.classList.toggle("dark"),
};
const KEYS = {
  Backspace: "back", Escape: "back", Home: "first", ArrowLeft: "previous", ArrowRight: "next",
  End: "last", "+": "larger", "=": "larger", "-": "smaller", 0: "fit",
};
const PANS = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };

function onKey(event) {
  const { key, target } = event;
  if ($("finder").contains(target)) return onSearchKey(event);
  if (event.ctrlKey || event.metaKey || event.altKey || target.tagName === "SELECT") return;
  wasDragged = false;
  if (event.shiftKey && PANS[key]) pan(...PANS[key]);
  else if (key === "/") $("search").select();
  else if (KEYS[key]) BUTTONS[KEYS[key]]();
  else if ((key === "Enter" || key === " ") && svg.contains(target)) target.dispatchEvent(new Event("click"));
  else return;
  event.preventDefault();
}

for (const [id, action] of Object.entries(BUTTONS)) $(id).onclick = action;
$("slider").oninput = () => goTo(Number($("slider").value));
$("numbers").onchange = () => goTo(position);
$("overlay").onchange = switchOverlay;
$("part").onchange = () => show(data.views[$("part").value]);
$("search").oninput = $("search").onfocus = search;
$("stage").onpointerdown = drag;
$("stage").onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 500), event);
};
addEventListener("keydown", onKey);
addEventListener("pointerdown", (event) => {
  if (!$("finder").contains(event.target)) $("found").hidden = true;
});

// The start

const { overlay, step, values } = data.start;
const available = ["none", overlay, ...Object.keys(data.scales), ...Object.keys(data.roots)];
for (const option of [...$("overlay").options]) if (!available.includes(option.value)) option.remove();
$("overlay").value = overlay ?? "none";
$("numbers").checked = values;
document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
const first = data.views[data.roots[overlay] ?? data.roots.forward];
show(first, first.boxes.findIndex((box) => box.blamed));
if (step !== null) goTo(view.forward + 1 + step);
