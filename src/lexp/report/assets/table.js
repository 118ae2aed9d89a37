// The table of results, a row's details, and the tables that follow it.

const columns = [
  ...data.columns.texts.map((title, n) => ({
    name: title,
    title,
    text: (row) => (title === "status" && row.status) || row.texts[n],
    compare: compareTexts,
    firstWay: 1,
    key: (row) => (row.untrained || ["", "-"].includes(row.texts[n]) ? null : row.texts[n].replace(/ untuned$/, "")),
  })),
  ...data.columns.metrics.map((metric, n) => ({
    name: metric,
    title: data.columns.numbers[n],
    text: (row) => row.numbers[n],
    compare: (a, b) => a - b,
    isFigure: true,
    firstWay: -(data.measures[metric]?.better ?? 1),
    key: (row) => (row.numbers[n] === "-" ? null : value(row, metric)),
  })),
];
const nameColumn = {
  name: "row",
  title: "row",
  text: (row) => row.label,
  key: (row) => row.label,
  compare: naturally,
  firstWay: 1,
};
// A phone has room for a row's name and its main figures. The rest lie to their right.
const narrowColumns = unique([
  nameColumn,
  ...data.columns.leading.flatMap((metric) => columns.filter(({ name }) => name === metric)),
  ...columns.filter(({ name }) => name === "lr" || !data.columns.settings.includes(name)),
]);
const opened = new Set();

// The sort is kept as a column's name, after a minus if it descends.
function sortingOf(text) {
  const column = [...columns, nameColumn].find(({ name }) => text === name || text === `-${name}`);
  return column ? { column, way: text === column.name ? 1 : -1 } : null;
}

function sorted(rows, sorting) {
  if (!sorting) return rows;
  const {
    column: { key, compare },
    way,
  } = sorting;
  // What was not measured comes last either way.
  return rows.sort(
    (a, b) => (key(a) == null) - (key(b) == null) || (key(a) == null ? 0 : way * compare(key(a), key(b))),
  );
}

// A heading sorts with the best first, then the other way, and then not at all.
const headings = new Map(
  [...columns, nameColumn].map((column) => {
    const button = element("button", column.title);
    button.onclick = () => {
      const sorting = sortingOf(stateOf("sort")),
        { firstWay, name } = column;
      const way = sorting?.column !== column ? firstWay : sorting.way === firstWay ? -firstWay : 0;
      change({ sort: way ? `${way < 0 ? "-" : ""}${name}` : "" });
    };
    return [column, holding(element("th", "", column.isFigure ? "figure" : ""), button)];
  }),
);

const figureCell = (figure) => element("td", figure, figure[0] === "*" ? "figure best" : "figure");

function lineBelow(className, span, ...content) {
  const cell = Object.assign(element("td"), { colSpan: span });
  return holding(element("tr", "", className), holding(cell, holding(element("div", "", "pinned"), ...content)));
}

function details(row) {
  const lists = row.cells.map(({ id, seed, folder, link, show, command }) => {
    const place = element("pre", folder);
    // Only a page that was opened from the disk can lead to a folder.
    if (location.protocol === "file:") place.replaceChildren(Object.assign(element("a", folder), { href: link }));
    const facts = [
      ["Cell", element("strong", row.cells.length > 1 ? `${id}, seed ${seed}` : id)],
      ["Folder", copyable(place)],
      ["To inspect it", copyable(element("pre", show))],
      ...(command ? [["To repeat it", copyable(element("pre", command))]] : []),
    ];
    return holding(
      element("dl"),
      ...facts.flatMap(([name, fact]) => [element("dt", name), holding(element("dd"), fact)]),
    );
  });
  const rerun = row.cells[0].command
    ? [element("p", "A finished cell is skipped. Add rerun=true to train it again.", "hint")]
    : [];
  return [...(row.failed ? [] : row.notes).map((note) => element("p", note)), ...lists, ...rerun];
}

function tagsOf(row, { limit, recommended }) {
  const notes = row.failed || row.stop ? 0 : row.notes?.length;
  return [
    isNarrow() && row.status !== "ok" && element("span", row.status, "tag"),
    row === recommended && element("span", "recommended", "tag recommended"),
    isOver(row, limit) && element("span", "over limit", "tag excess"),
    notes && Object.assign(element("span", counted(notes, "note"), "tag"), { title: row.notes.join("\n") }),
  ]
    .filter(Boolean)
    .flatMap((tag) => [" ", tag]);
}

function rowGroup(row, shownColumns, view) {
  const isAside = row.untrained || row.verdict === "other rate" || row.stop;
  const group = element("tbody", "", isAside ? "aside" : row.failed ? "failed" : "");
  group.classList.toggle("over", isOver(row, view.limit));
  const line = group.appendChild(element("tr", "", "row"));
  for (const { name, text, isFigure } of shownColumns) {
    const [, main, aside] = text(row).match(isFigure ? /^(.*?)( [[±].*)?$/ : name === "lr" ? /^(\S*)(.*)$/ : /^(.*)$/s);
    const gap = row.gaps?.[name],
      cell = line.appendChild(isFigure ? figureCell(main) : element("td", main));
    if (aside || gap) cell.append(element("small", aside || ` (${gap})`));
    cell.classList.toggle("held", name === data.heldMetric);
    if (name === "status" && !isNarrow()) cell.append(...tagsOf(row, view));
  }
  const opener = element(row.cells ? "button" : "div", line.firstChild.textContent);
  line.firstChild.replaceChildren(opener);
  if (!row.cells) return group;
  if (isNarrow()) line.firstChild.append(...tagsOf(row, view));
  if (row.failed && row.notes.length) group.append(lineBelow("reason", shownColumns.length, row.notes.join(" ")));
  const setOpen = (isOpen) => {
    opened[isOpen ? "add" : "delete"](row);
    opener.ariaExpanded = String(isOpen);
    if (isOpen) group.append(lineBelow("details", shownColumns.length, ...details(row)));
    else group.querySelector(".details")?.remove();
  };
  setOpen(opened.has(row));
  opener.title = row.label;
  // Selecting a figure with the mouse ends in a click too.
  line.onclick = ({ target }) => (target === opener || getSelection().isCollapsed) && setOpen(!opened.has(row));
  return group;
}

function drawTable(view) {
  const { rows, sorting, limit } = view,
    table = byId("table");
  const isUsed = ({ text }, n) => n === 0 || rows.some((row) => !["", "-"].includes(text(row)));
  const shownColumns = (isNarrow() ? narrowColumns : columns).filter(isUsed);
  const line = table.tHead.rows[0],
    wanted = shownColumns.map((column) => headings.get(column));
  // A heading that is left in place keeps the keyboard's focus.
  if (line.cells.length !== wanted.length || wanted.some((cell, n) => cell !== line.cells[n]))
    line.replaceChildren(...wanted);
  for (const [column, heading] of headings) {
    heading.ariaSort = sorting?.column === column ? (sorting.way > 0 ? "ascending" : "descending") : null;
  }
  for (const group of [...table.tBodies]) group.remove();
  table.append(...rows.map((row) => rowGroup(row, shownColumns, view)));
  table.classList.remove("tight");
  table.classList.toggle("tight", table.offsetWidth > table.parentNode.clientWidth);
  byId("sideways").hidden = table.offsetWidth <= table.parentNode.clientWidth;
  const over = rows.filter((row) => isOver(row, limit)).length;
  byId("over").textContent = over
    ? `Over the limit of ${limit.text}: ${counted(over, "row")}. The filter fits=yes hides them.`
    : "";
}

function revealRow(row) {
  opened.add(row);
  byId("results").classList.add("whole");
  const view = currentView();
  drawTable(view);
  byId("table").tBodies[view.rows.indexOf(row)].scrollIntoView({ block: "center" });
}

function drawSides({ rows: shown }) {
  const sections = data.sides.map(({ title, headings, rows, caption }) => {
    const section = element("section"),
      frame = element("div", "", "scroll"),
      table = frame.appendChild(element("table"));
    table
      .createTHead()
      .insertRow()
      .append(
        ...headings.texts.map((text) => element("th", text)),
        ...headings.numbers.map((text) => element("th", text, "figure")),
      );
    const body = table.createTBody();
    for (const { row, texts, numbers } of rows) {
      if (row == null || shown.includes(data.rows[row]))
        body.insertRow().append(...texts.map((text) => element("td", text)), ...numbers.map(figureCell));
    }
    section.hidden = !body.rows.length;
    return holding(section, element("h2", title), frame, element("p", caption, "hint"));
  });
  byId("sides").replaceChildren(...sections);
}
