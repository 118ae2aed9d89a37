// The plot of one metric against another, with its Pareto front.

const SYMBOLS = [
  ["circle", "●"],
  ["diamond", "◆"],
  ["square", "■"],
  ["triangle-up", "▲"],
];
const LABEL_SIDES = { "top center": [0, 1], "bottom center": [0, -1], "middle right": [1, 0], "middle left": [-1, 0] };
const NARROW_LABELS = 3;

function axisTitle(metric) {
  const { title, unit, better } = data.measures[metric];
  return `${title}${unit ? ` (${unit})` : ""}, ${better > 0 ? "higher" : "lower"} is better`;
}

function paretoFront(rows, x, y) {
  const merit = (row, metric) => data.measures[metric].better * value(row, metric);
  const front = [];
  for (const row of [...rows].sort((a, b) => merit(b, x) - merit(a, x) || merit(b, y) - merit(a, y))) {
    if (!front.length || merit(row, y) > merit(front.at(-1), y)) front.push(row);
  }
  return front;
}

function errorBars(rows, metric, color) {
  const reach = (end) => rows.map(({ values: { [metric]: found } }) => Math.abs((found[end] ?? found[0]) - found[0]));
  return { array: reach(2), arrayminus: reach(1), symmetric: false, thickness: 1, width: 0, color: `${color}80` };
}

// An axis that holds the rows, their intervals and the `extra` values, and the pixel at which it puts a row.
function scaleOf(rows, metric, extra, length, isLog) {
  const scaled = (number) => (isLog ? Math.log10(number) : number);
  const ends = [...rows.flatMap((row) => row.values[metric].slice(0, 3)), ...extra]
    .filter((end) => end != null)
    .map(scaled)
    .filter(isFinite);
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const room = (high - low || Math.abs(high) || 1) * 0.08;
  return {
    range: [low - room, high + room],
    length,
    pixel: (row) => ((scaled(value(row, metric)) - low + room) / (high - low + 2 * room)) * length,
  };
}

function shortName(row) {
  const name = row.label
    .split(" ")
    .filter((word) => ![`method=${row.method}`, `source=${row.source}`].includes(word))
    .join(" ");
  return shortened(name || row.method, isNarrow() ? 130 : 420);
}

// The side of its point on which each named row's label covers nothing. A row with no such side gets no label.
function placeLabels(named, rows, across, up) {
  const taken = rows.map((row) => ({ x: across.pixel(row), y: up.pixel(row), width: 9, height: 9 }));
  const overlap = (a, b) =>
    2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;
  const labels = new Map();
  for (const row of named) {
    // Where a user's own label has no room, its method may.
    const texts = [shortName(row), ...(row.settings.label ? [row.method] : [])];
    for (const [text, side, [right, above]] of texts.flatMap((text) =>
      Object.entries(LABEL_SIDES).map((way) => [text, ...way]),
    )) {
      const width = CHARACTER_WIDTH * text.length,
        height = 14;
      const box = { x: across.pixel(row) + right * (width / 2 + 8), y: up.pixel(row) + above * height, width, height };
      const isInside = box.x > width / 2 && box.x + width / 2 < across.length;
      if (!isInside || taken.some((other) => overlap(box, other))) continue;
      taken.push(box);
      labels.set(row, { text, side });
      break;
    }
  }
  return labels;
}

function drawTradeOff({ rows: shown, limit, recommended }) {
  const [x, y, isLog, target] = [byId("x").value, byId("y").value, byId("log").checked, byId("pareto")];
  const finished = data.rows.filter((row) => row.ok && shown.includes(row));
  const rows = finished.filter((row) => row.values[x] && row.values[y]);
  target.hidden = byId("pareto-key").hidden = byId("pareto-caption").hidden = !rows.length;
  byId("pareto-empty").hidden = rows.length > 0;
  if (!rows.length) return;

  const isFaint = (row) => row.verdict === "other rate" || isOver(row, limit);
  // Each tool ran on its own data, so no row beats another tool's.
  const isMixed = unique(rows.map((row) => row.source)).length > 1;
  const front = paretoFront(
    rows.filter((row) => !isFaint(row) && (!isMixed || row.source === "lexp")),
    x,
    y,
  );
  const baselines = data.rows.filter((row) => row.untrained && row.values[y]);
  const limitAt = limit && x === data.heldMetric ? [limit.bytes / 2 ** 20] : [];
  const margin = { l: isNarrow() ? 52 : 68, r: 16, t: 26, b: 46 },
    height = mainHeight();
  // A limit far from every row would squeeze them into a corner.
  const nearLimit = limitAt.filter((at) => rows.some((row) => at < 2 * value(row, x) && at > value(row, x) / 2));
  const across = scaleOf(rows, x, nearLimit, target.clientWidth - margin.l - margin.r, isLog);
  const up = scaleOf(
    rows,
    y,
    baselines.map((row) => value(row, y)),
    height - margin.t - margin.b,
    false,
  );
  const chosen = rows.filter((row) => row === recommended);
  const notable = isNarrow()
    ? [...chosen, front.at(-1), front[0]]
    : [...chosen, ...front, ...(rows.length <= MAX_LABELS ? rows : [])];
  const labels = placeLabels(
    unique(notable)
      .filter(Boolean)
      .slice(0, isNarrow() ? NARROW_LABELS : MAX_LABELS),
    rows,
    across,
    up,
  );

  const at = (some) => ({ x: some.map((row) => value(row, x)), y: some.map((row) => value(row, y)) });
  const groups = methods
    .map((name, n) => {
      const [symbol, mark] = SYMBOLS[Math.floor(n / palette("series").length) % SYMBOLS.length];
      return { name, symbol, mark, color: colourOf(n), own: rows.filter((row) => row.method === name) };
    })
    .filter(({ own }) => own.length);
  const traces = groups.map(({ name, symbol, color, own }) => ({
    ...at(own),
    name: plain(name),
    mode: "markers+text",
    customdata: own.map((row) => data.rows.indexOf(row)),
    text: own.map((row) => plain(labels.get(row)?.text ?? "")),
    textposition: own.map((row) => labels.get(row)?.side ?? "top center"),
    cliponaxis: false,
    textfont: { size: 11, color: themed("muted") },
    hovertext: own.map((row) =>
      tooltip(row.label, ...[y, x].map((m) => `${data.measures[m].title}: ${row.values[m][3]}`)),
    ),
    hoverinfo: "text",
    error_x: errorBars(own, x, color),
    error_y: errorBars(own, y, color),
    marker: {
      size: own.map((row) => (row === recommended ? 14 : 10)),
      color,
      symbol,
      opacity: own.map((row) => (isFaint(row) ? 0.4 : 1)),
      line: { color: themed("text"), width: own.map((row) => (row === recommended ? 2 : 0)) },
    },
  }));
  const rule = (color, where) => ({ type: "line", line: { width: 1, color, dash: "dash" }, ...where });
  const note = (color, text, where) => ({
    text,
    font: { size: 11, color },
    showarrow: false,
    yanchor: "bottom",
    ...where,
  });
  const sideOf = (n) => ({ xref: "paper", x: [0, 1, 0.5][n % 3] });
  plot(
    target,
    [
      {
        ...at(front),
        name: "Pareto front",
        mode: "lines",
        line: { dash: "dot", color: themed("muted"), width: 1.5 },
        hoverinfo: "skip",
      },
      ...traces,
    ],
    {
      height,
      margin,
      xaxis: { title: plain(axisTitle(x)), type: isLog ? "log" : "linear", range: across.range },
      yaxis: { title: plain(axisTitle(y)), range: up.range },
      shapes: [
        ...baselines.map((row) =>
          rule(themed("muted"), { xref: "paper", x0: 0, x1: 1, y0: value(row, y), y1: value(row, y) }),
        ),
        ...limitAt.map((size) => rule(themed("caution"), { yref: "paper", y0: 0, y1: 1, x0: size, x1: size })),
      ],
      annotations: [
        ...baselines.map((row, n) => note(themed("muted"), plain(row.label), { ...sideOf(n), y: value(row, y) })),
        ...limitAt.map((size) =>
          note(themed("caution"), "limit", { yref: "paper", y: 1, x: isLog ? Math.log10(size) : size }),
        ),
      ],
    },
  );
  target.removeAllListeners("plotly_click");
  // A tap is a phone's only way to see a tooltip.
  target.on("plotly_click", ({ points }) => hasTouch.matches || revealRow(data.rows[points[0].customdata]));

  drawKey("pareto-key", groups);
  byId("pareto-caption").textContent = [
    front.length > 1 &&
      `${rows.some(isFaint) ? "Faint rows aside, no" : "No"} other row beats one on the dotted line in both measures.`,
    chosen.length && "The ringed point is recommended.",
    rows.some((row) => isOver(row, limit)) && "Rows over the limit are faint.",
    rows.some((row) => [x, y].some((metric) => row.values[metric][1] != null)) && "Bars are 95% intervals.",
    isMixed && "These rows come from different tools, which ran on their own data and hardware.",
    rows.length < finished.length &&
      `Not drawn, for lack of one of these figures: ${counted(finished.length - rows.length, "row")}.`,
    hasTouch.matches ? "Tap a point for its name." : "Click a point to open its row.",
  ]
    .filter(Boolean)
    .join(" ");
}
