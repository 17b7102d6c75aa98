// The kernels that each tool checked, and those that none did.
const coverageRows = (data.coverage?.tables ?? []).flatMap((table) =>
  table.rows.map((numbers) => {
    const cells = numbers.map(text);
    return { table, cells, tool: cells[table.columns.indexOf("tool")] };
  }));
const coverageMatches = matcher((row) => row.cells);
const AS_CODE = ["kernel", "test", "where", "source file"];

function coverageTable([table, rows]) {
  const head = element("tr", "", table.columns.map((name) => element("th", "", name)));
  const body = element("tbody", "");
  const draw = (row) => element("tr", "", row.cells.map((content, index) => {
    const name = table.columns[index];
    return cell("td", name, "", AS_CODE.includes(name) ? element("code", "", content) : content);
  }));
  const more = paged(body, rows, draw, 20);
  const left = table.total - table.rows.length;
  return element("section", "",
    element("h2", "", `${table.title} `, badge(number(rows.length), "")),
    element("table", "card", element("thead", "", head), body), more,
    left && element("p", "muted", `This page leaves out ${count(left, "row")}: `,
      element("code", "", `cudasan-batch coverage --list ${table.name}`), " prints all."));
}

if (data.coverage) {
  VIEWS.coverage = {
    title: "Coverage",
    filters: [],
    total: coverageRows.length,
    // A row that names no tool holds for all of them.
    matching: (state) => coverageRows.filter((row) => coverageMatches(row, row.tool ? state : { ...state, tool: "" })),
    empty: data.coverage.totals.join(". "),
    draw: (matching) => [
      ...data.coverage.totals.map((line) => element("p", "", element("b", "", line))),
      element("p", "muted", data.coverage.notes.join(" ")),
      ...[...Map.groupBy(matching, (row) => row.table)].map(coverageTable),
    ],
  };
}
