// What all plots share: the theme, the size, touch and the key.

const MAX_LABELS = 30;
const CHARACTER_WIDTH = 6.8;
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const hasTouch = matchMedia("(any-pointer: coarse)");
const methods = unique(data.rows.filter((row) => row.ok).map((row) => row.method));
const lastDrawn = new Map();

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const palette = (name) => themed(name).split(/\s+/);
const colourOf = (n) => palette("series").at(n % palette("series").length);
const mainHeight = () => (isNarrow() ? 320 : 420);

// Plotly reads a subset of HTML in its labels.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Long labels often differ only at one end, so the middle goes.
function shortened(text, pixels) {
  const half = Math.floor(pixels / CHARACTER_WIDTH / 2);
  return text.length > 2 * half + 1 ? `${text.slice(0, half)}…${text.slice(-half)}` : text;
}

// A tooltip wider than its plot would be cut off.
const tooltip = (label, ...lines) =>
  [...(label.match(isNarrow() ? /\S.{0,26}(?=\s|$)|\S{27}/g : /\S.{0,70}(?=\s|$)|\S{71}/g) ?? []), ...lines]
    .map(plain)
    .join("<br>");

function plot(target, traces, { xaxis, yaxis, margin, ...own }) {
  const axis = ({ title, ...rest }) => ({
    gridcolor: themed("rule"),
    zeroline: false,
    automargin: true,
    separatethousands: true,
    minexponent: 6,
    title: { text: title, standoff: 10, font: { size: isNarrow() ? 12 : 13 } },
    ...rest,
  });
  const layout = {
    // The size is set here and not by Plotly, whose own resizing forgets the height.
    width: target.clientWidth,
    margin: { t: 26, r: 16, b: 46, l: isNarrow() ? 46 : 60, ...margin },
    font: { family: "system-ui, sans-serif", size: isNarrow() ? 11 : 12, color: themed("text") },
    paper_bgcolor: themed("page"),
    plot_bgcolor: themed("page"),
    hoverlabel: {
      bgcolor: themed("panel"),
      bordercolor: themed("border"),
      font: { color: themed("text") },
      align: "left",
    },
    modebar: { bgcolor: themed("page"), color: themed("muted"), activecolor: themed("text") },
    showlegend: false,
    // A finger on a plot scrolls the page.
    dragmode: hasTouch.matches ? false : "zoom",
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...own,
  };
  // Drawing is slow, and would undo the reader's zoom.
  const figure = JSON.stringify([traces, layout]);
  if (lastDrawn.get(target) === figure) return;
  lastDrawn.set(target, figure);
  // Plotly's own buttons include one that uploads the data.
  const buttons = {
    displaylogo: false,
    displayModeBar: hasTouch.matches ? false : "hover",
    modeBarButtons: [["toImage", "resetScale2d"]],
  };
  Plotly.react(target, traces, layout, buttons);
}

// A key outside its plot wraps as text does. Plotly's would take the plot's room, and scroll by itself.
function drawKey(id, items) {
  byId(id).replaceChildren(
    ...items.map(({ name, color, mark, dash }) => {
      const item = element("span", name);
      if (mark) item.dataset.mark = mark;
      item.style.setProperty("--colour", color);
      item.style.setProperty("--dash", { dash: "dashed", dot: "dotted" }[dash] ?? "solid");
      return item;
    }),
  );
}
