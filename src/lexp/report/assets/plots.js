// The plots of learning rates, the memory split, the heat map and the curves.

const DASHES = ["solid", "dash", "dot"];
const CURVES = {
  loss: "training loss",
  "eval/loss": "held-out loss",
  "eval/preference_error": "preference error (%)",
  "eval/accuracy": "validation accuracy (%)",
  tokens_per_sec: "tokens/s",
  memory_reserved_bytes: "memory held (MiB)",
};
const hasSplit = (row) => Object.keys(row.split ?? {}).length > 0;
const hasCurve = (row, name) => row.curves?.[name][0].length > 0;

function drawRates({ rows: shown }) {
  const numbers = unique(shown.map((row) => row.setting).filter((n) => n != null)).slice(0, MAX_LABELS);
  byId("search").hidden = !numbers.length;
  if (!numbers.length) return;
  const settings = numbers.map((number) => ({ ...data.rates.settings[number], color: colourOf(number), number }));
  const { axis } = settings[0];
  const alike = settings.filter((setting) => setting.axis.meaning === axis.meaning);
  const yaxis = { title: plain(axis.title), type: axis.type, nticks: 8 };
  byId("other-rates").hidden = alike.length === settings.length;
  const traces = alike.flatMap(({ label, points, color }) => {
    const trace = (some, own) => ({
      x: some.map((point) => point.rate),
      y: some.map((point) => point.loss),
      hovertext: some.map((point) => tooltip(label, `lr ${point.text[0]}: ${point.text[1]}`, point.status)),
      hoverinfo: "text",
      mode: "markers",
      line: { color, width: 1.5 },
      ...own,
    });
    const finished = points.filter((point) => point.finished);
    const stopped = points.filter((point) => !point.finished && point.loss != null);
    const broken = points.filter((point) => point.loss == null);
    const symbol = finished.map((point) => (point.chosen ? "star" : "circle")),
      size = finished.map((point) => (point.chosen ? 15 : 8));
    return [
      trace(finished, { mode: "lines+markers", marker: { color, symbol, size, opacity: 1, line: { width: 0 } } }),
      trace(stopped, { marker: { color, symbol: "circle-open", size: 9 } }),
      trace(broken, {
        y: broken.map(() => 1),
        yaxis: "y2",
        cliponaxis: false,
        marker: { color, symbol: "x", size: 9 },
      }),
    ].filter(({ x }) => x.length);
  });
  const rates = unique(traces.flatMap(({ x }) => x));
  plot(byId("rates"), traces, {
    height: mainHeight(),
    xaxis: {
      title: "learning rate",
      type: "log",
      tickformat: "~g",
      ...(rates.length <= (isNarrow() ? 6 : 12) ? { tickvals: rates } : { dtick: 1 }),
    },
    yaxis: { ...yaxis, domain: [0, 0.95] },
    yaxis2: { domain: [0.95, 1], range: [0, 1], visible: false, fixedrange: true },
  });
  drawKey(
    "rate-key",
    alike.map(({ label, color }) => ({ name: label, color })),
  );
  const lines = settings.flatMap(({ label, points, heading }) =>
    ["lr", heading].map((title, n) => {
      const figures = points.map((point) => element("td", point.text[n], n && point.chosen ? "figure best" : "figure"));
      return holding(
        element("tr", "", n ? "" : "aside"),
        element("td", n ? "" : label),
        element("td", title),
        ...figures,
      );
    }),
  );
  byId("rate-table").tBodies[0].replaceChildren(...lines);
  drawRace(
    shown.filter((row) => alike.some(({ number }) => number === row.setting)),
    axis.curve,
    yaxis,
  );
}

function drawRace(rows, curve, yaxis) {
  const stopped = rows.filter((row) => row.stop);
  byId("race").hidden = byId("race-caption").hidden = !stopped.length;
  if (!stopped.length) return;
  const traces = rows.map((row) => ({
    x: row.curves[curve]?.[0],
    y: row.curves[curve]?.[1],
    hovertext: tooltip(row.label),
    hoverinfo: "text+x+y",
    mode: "lines",
    line: { color: colourOf(row.setting), width: row.place == null ? 1 : 2.5 },
  }));
  traces.push({
    x: stopped.map((row) => row.stop[0]),
    y: stopped.map((row) => row.stop[1]),
    mode: "markers",
    hoverinfo: "text",
    hovertext: stopped.map((row) => tooltip(row.label, row.status)),
    marker: { symbol: "x", size: 8, color: stopped.map((row) => colourOf(row.setting)) },
  });
  plot(byId("race"), traces, { height: mainHeight(), xaxis: { title: "step" }, yaxis });
}

function drawSplit({ rows: shown }) {
  const predicted = shown.filter(hasSplit),
    rows = predicted.slice(0, MAX_LABELS),
    places = rows.map((_, n) => n);
  byId("memory").hidden = !rows.length;
  if (!rows.length) return;
  // On a phone a row's name goes above its bar, which then has the whole width.
  const narrow = isNarrow(),
    target = byId("split");
  const traces = Object.keys(rows[0].split).map((part, n) => ({
    type: "bar",
    orientation: "h",
    name: part,
    marker: { color: palette("parts")[n], line: { width: 0 } },
    width: narrow ? 0.4 : 0.75,
    y: places,
    x: rows.map((row) => row.split[part][0]),
    hovertext: rows.map((row) => `${part}: ${row.split[part][1]}`),
    hoverinfo: "text",
    textposition: "none",
  }));
  traces.push({
    name: "measured",
    mode: "markers",
    marker: { symbol: "line-ns-open", size: narrow ? 12 : 17, color: themed("text"), line: { width: 3 } },
    y: places,
    x: rows.map((row) => value(row, "memory_peak_bytes")),
    hoverinfo: "text",
    hovertext: rows.map((row) => `measured: ${row.values.memory_peak_bytes?.[3]}`),
  });
  const room = target.clientWidth * (narrow ? 0.9 : 0.4);
  const names = rows.map((row) => plain(shortened(row.label + (row.ok ? "" : ` (${row.status})`), room)));
  plot(target, traces, {
    barmode: "stack",
    height: 84 + (narrow ? 38 : 28) * rows.length,
    margin: { l: 8 },
    xaxis: { title: "peak memory (MiB)", rangemode: "tozero" },
    yaxis: {
      tickvals: places,
      ticktext: names,
      range: [rows.length - 0.5, -0.5],
      showgrid: false,
      showticklabels: !narrow,
      ticklabelstandoff: 6,
    },
    annotations: narrow
      ? names.map((text, y) => ({ text, y, x: 0, xanchor: "left", yshift: 16, showarrow: false }))
      : [],
  });
  drawKey(
    "split-key",
    traces.map(({ name, type, marker: { color } }) => ({ name, color, mark: type === "bar" ? "■" : "|" })),
  );
  byId("more-splits").textContent =
    predicted.length > rows.length ? `These are the first ${rows.length} of ${predicted.length} rows.` : "";
}

function drawHeatMap({ rows: shown, gridAxes }) {
  byId("grid").hidden = !gridAxes;
  if (!gridAxes) return;
  const [metric, down, across] = ["heat", "heat-rows", "heat-columns"].map((id) => byId(id).value),
    target = byId("heatmap");
  const { better } = data.measures[metric];
  const merit = (row) => (row?.ok && row.values[metric] ? better * value(row, metric) : -Infinity);
  const rows = data.rows.filter((row) => row.source === gridAxes.source && shown.includes(row));
  target.hidden = !rows.some((row) => merit(row) > -Infinity);
  byId("heatmap-empty").hidden = !target.hidden;
  if (target.hidden) return;
  const levels = (key) => {
    const found = unique(rows.map((row) => row.settings[key]));
    return found.some(isNaN) ? found : found.sort(compareTexts);
  };
  const [ys, xs] = [levels(down), levels(across)];
  const squares = ys.map(() => xs.map(() => null));
  for (const row of rows) {
    const line = squares[ys.indexOf(row.settings[down])],
      n = xs.indexOf(row.settings[across]);
    if (!line[n] || merit(row) > merit(line[n])) line[n] = row;
  }
  const each = (pick) => squares.map((line) => line.map(pick));
  const axis = (key, found) => ({
    title: plain(key),
    tickvals: found.map((_, n) => n),
    showgrid: false,
    ticks: "",
    ticklabelstandoff: 4,
    ticktext: found.map((level) => plain(shortened(level || "-", target.clientWidth * 0.28))),
  });
  const texts = each((row) => (row ? (row.ok ? (row.values[metric]?.[3] ?? "-") : row.status) : ""));
  const [faint, strong] = palette("heat"),
    hasRoom = (text) => CHARACTER_WIDTH * text.length * xs.length < 0.75 * target.clientWidth;
  // What has no room is left to the tooltip.
  const brief = (text) => [text.replace(/ (?:[[±]|at ).*/, ""), "·"].find(hasRoom) ?? "";
  const trace = {
    type: "heatmap",
    z: each((row) => (merit(row) > -Infinity ? value(row, metric) : null)),
    text: texts.flat().every(hasRoom) ? texts : texts.map((line) => line.map(brief)),
    texttemplate: xs.length * ys.length <= 400 ? "%{text}" : "",
    textfont: { size: isNarrow() ? 11 : 12, color: themed("text") },
    hovertext: squares.map((line, y) => line.map((row, x) => (row ? tooltip(row.label, texts[y][x]) : ""))),
    hoverinfo: "text",
    colorscale: [
      [0, faint],
      [1, strong],
    ],
    reversescale: better < 0,
    showscale: false,
    xgap: 2,
    ygap: 2,
  };
  const height = Math.min(900, 100 + 40 * ys.length);
  plot(target, [trace], { height, xaxis: axis(across, xs), yaxis: { ...axis(down, ys), autorange: "reversed" } });
}

// With few methods, each keeps its colour from the trade-off plot, and its rows differ in their dashes.
function lineStyles(rows) {
  const turns = rows.map((row, n) => rows.slice(0, n).filter((other) => other.method === row.method).length);
  const byMethod =
    methods.length > 1 &&
    methods.length <= palette("series").length &&
    rows.every((row) => row.ok) &&
    Math.max(...turns) < DASHES.length;
  return rows.map((row, n) => ({
    color: colourOf(byMethod ? methods.indexOf(row.method) : n),
    dash: DASHES[byMethod ? turns[n] : 0],
    width: 1.5,
  }));
}

function drawCurves({ rows: shown, sorting }) {
  const drawn = shown.filter((row) => hasCurve(row, "loss")),
    most = palette("series").length;
  byId("training").hidden = !drawn.length;
  if (!drawn.length) return;
  if (!sorting && drawn.length > most) drawn.sort((a, b) => (a.place ?? 1e9) - (b.place ?? 1e9));
  const rows = drawn.slice(0, most),
    styles = lineStyles(rows),
    ranked = sorting ? 0 : rows.filter((row) => row.place != null).length;
  drawKey(
    "curve-key",
    rows.map((row, n) => ({ name: row.label, ...styles[n] })),
  );
  const which =
    ranked === rows.length
      ? `The best ${most}`
      : ranked
        ? `The ${ranked} ranked and the first ${most - ranked} others,`
        : `The first ${most}`;
  byId("more-curves").textContent =
    drawn.length > most ? `${which} of ${drawn.length} rows with curves. Filter or sort to see others.` : "";
  const differs = (name) => unique(rows.map((row) => row.meanings[name])).length > 1;
  byId("other-losses").hidden = !Object.keys(CURVES).some(differs);
  const targets = [...byId("curves").children];
  for (const target of targets)
    target.hidden = differs(target.dataset.curve) || !rows.some((row) => hasCurve(row, target.dataset.curve));
  for (const target of targets.filter(({ hidden }) => !hidden)) {
    const name = target.dataset.curve;
    const traces = rows.map((row, n) => ({
      x: row.curves[name][0],
      y: row.curves[name][1],
      hovertemplate: `%{meta}<br>step %{x}: %{y}<extra></extra>`,
      meta: tooltip(row.label),
      mode: row.curves[name][0].length < 12 ? "lines+markers" : "lines",
      line: styles[n],
      marker: { size: 4 },
    }));
    const yaxis = { title: CURVES[name], rangemode: name.includes("loss") ? "normal" : "tozero" };
    plot(target, traces, { height: isNarrow() ? 230 : 270, xaxis: { title: "step" }, yaxis });
  }
}
