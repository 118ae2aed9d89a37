// The page is drawn from one state, which its address holds. So Back, a reload and a link all show the same.

const CONTROLS = ["filter", "limit", "unit", "x", "y", "log", "heat", "heat-rows", "heat-columns"];
const DEFAULTS = { limit: data.limit.value, unit: data.limit.unit };
let state = new URLSearchParams(location.hash.slice(1));
let drawnWidth;

const stateOf = (name) => state.get(name) ?? DEFAULTS[name] ?? "";

function change(values) {
  for (const [name, text] of Object.entries(values)) {
    if (text === (DEFAULTS[name] ?? "")) state.delete(name);
    else state.set(name, text);
  }
  draw();
  history.replaceState(null, "", Object.assign(new URL(location.href), { hash: state.toString() }));
}

function currentView() {
  const unit = Object.hasOwn(data.limit.units, stateOf("unit")) ? stateOf("unit") : DEFAULTS.unit,
    amount = Number(stateOf("limit"));
  const limit = amount > 0 ? { bytes: amount * data.limit.units[unit], text: `${amount} ${unit}` } : null;
  const { unlimited, limited } = data.headlines;
  const headline = limit ? (limited.findLast(([size]) => size <= limit.bytes) ?? limited[0])[1] : unlimited;
  const sorting = sortingOf(stateOf("sort")),
    rows = sorted(filtered(stateOf("filter"), limit), sorting);
  const shownAxes = data.axes.filter(({ source }) => rows.some((row) => row.ok && row.source === source));
  return {
    rows,
    sorting,
    limit,
    unit,
    headline,
    recommended: data.rows.find((row) => row.entry === headline.entry),
    axes: shownAxes[0],
    gridAxes: shownAxes.find(({ grid }) => grid.length > 1),
  };
}

// A list shows the reader's choice, or else what suits the rows in view.
function offer(id, options, usual) {
  const list = byId(id),
    names = options.map(([name]) => name);
  if (String(names) !== String([...list.options].map((option) => option.value))) {
    list.replaceChildren(...options.map(([name, title]) => new Option(title, name)));
  }
  list.value = names.includes(stateOf(id)) ? stateOf(id) : usual;
}

function drawControls({ rows, limit, unit, axes, gridAxes }) {
  // Setting a field's value would disturb what is being typed in it.
  for (const id of ["filter", "limit"]) if (byId(id).value !== stateOf(id)) byId(id).value = stateOf(id);
  byId("limit").placeholder = data.limit.own
    ? Number((data.limit.own / data.limit.units[unit]).toPrecision(3))
    : "none";
  byId("log").checked = Boolean(stateOf("log"));
  const metrics = Object.entries(data.measures).map(([name, { title }]) => [name, title]),
    keys = gridAxes?.grid ?? [];
  const showsLimit = limit && rows.some((row) => row.ok && row.held != null && row.values[axes?.y]);
  offer(
    "unit",
    Object.keys(data.limit.units).map((name) => [name, name]),
    unit,
  );
  offer("x", metrics, showsLimit ? data.heldMetric : axes?.x);
  offer("y", metrics, axes?.y);
  offer("heat", metrics, gridAxes?.y);
  offer(
    "heat-rows",
    keys.map((key) => [key, key]),
    keys[0],
  );
  offer(
    "heat-columns",
    keys.map((key) => [key, key]),
    keys[1],
  );
}

function drawHeadline({ headline, limit }) {
  // Python has escaped these.
  for (const id of ["answer", "recommendation"]) byId(id).innerHTML = headline[id];
  for (const slot of byId("headline").querySelectorAll(".limit")) slot.textContent = limit.text;
  for (const command of byId("headline").querySelectorAll("pre"))
    command.replaceWith(copyable(command.cloneNode(true)));
}

function draw() {
  const view = currentView(),
    isEmpty = !view.rows.length;
  drawnWidth = pageWidth();
  drawControls(view);
  drawHeadline(view);
  byId("count").textContent = `${view.rows.length} of ${counted(data.rows.length, "row")}`;
  document.querySelector("main").hidden = byId("csv").hidden = isEmpty;
  byId("no-rows").hidden = !isEmpty;
  byId("no-rows").firstChild.textContent = isEmpty ? whyNoRows(stateOf("filter")) : "";
  drawTable(view);
  drawSides(view);
  byId("tradeoff").hidden = !view.axes;
  if (view.axes) drawTradeOff(view);
  drawRates(view);
  drawSplit(view);
  drawHeatMap(view);
  drawCurves(view);
}

function prepareCsv() {
  // The BOM tells Excel that the file is UTF-8.
  const parts = ["\ufeff", data.csvHeader, ...currentView().rows.map((row) => row.csv)];
  URL.revokeObjectURL(byId("csv").href);
  byId("csv").href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
}

function drawFailures({ summary, reasons, filter }) {
  const box = byId("failures");
  box.hidden = false;
  box.querySelector("strong").textContent = summary;
  box.querySelector("ul").append(...reasons.map((reason) => element("li", reason)));
  byId("show-failures").onclick = () => {
    change({ filter });
    byId("results").scrollIntoView();
  };
}

function drawFixedParts() {
  if (data.failures) drawFailures(data.failures);
  byId("budget").hidden = !data.limit.offered;
  byId("rate-caption").textContent = data.rates.caption;
  byId("warnings").append(...data.warnings.map((warning) => element("li", warning)));
  byId("legend").append(...data.legend.map((line) => element("p", line)));
  for (const [name, facts] of Object.entries(data.setup)) {
    byId("setup").append(element("dt", name), ...facts.map((fact) => element("dd", fact)));
  }
  for (const name of Object.keys(CURVES)) byId("curves").appendChild(element("div", "", "plot")).dataset.curve = name;
}

function listen() {
  for (const id of CONTROLS) {
    byId(id).oninput = ({ target }) => change({ [id]: id === "log" ? (target.checked ? "on" : "") : target.value });
  }
  byId("clear").onclick = () => change({ filter: "" });
  byId("all-rows").onclick = () => byId("results").classList.add("whole");
  byId("csv").onclick = byId("csv").oncontextmenu = prepareCsv;
  onhashchange = () => {
    state = new URLSearchParams(location.hash.slice(1));
    draw();
  };
  darkScheme.onchange = hasTouch.onchange = draw;
  // The width also changes when a scroll bar comes or goes.
  let waiting;
  new ResizeObserver(() => {
    clearTimeout(waiting);
    waiting = setTimeout(() => pageWidth() === drawnWidth || draw(), 100);
  }).observe(document.querySelector("nav"));
}

drawFixedParts();
listen();
draw();
