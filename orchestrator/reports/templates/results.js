// The table of all results.
const COLUMNS = { test: "Test", suite: "Suite", tool: "Tool", outcome: "Outcome", verdict: "Verdict", seconds: "Duration" };
const collator = new Intl.Collator("en", { numeric: true });

function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 100 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

// `sort` is a column's name, after a minus if descending. A result with no duration goes last.
function sorted(rows, sort) {
  const [column, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  if (!Object.hasOwn(COLUMNS, column)) return rows;
  if (column !== "seconds") return rows.toSorted((a, b) => sign * collator.compare(a[column], b[column]));
  return rows.toSorted((a, b) => (a.seconds === null) - (b.seconds === null) || sign * (a.seconds - b.seconds));
}

function cell(tag, column, className, ...children) {
  const node = element(tag, className, ...children);
  node.dataset.column = column;
  return node;
}

// A click sorts, the next reverses, and the third goes back to the most severe first.
function columnHeading([column, title], sort) {
  const steps = column === "seconds" ? [`-${column}`, column, ""] : [column, `-${column}`, ""];
  const control = button("", title, () => {
    choose({ sort: steps[(steps.indexOf(sort) + 1) % steps.length] });
    byId(control.id).focus();
  });
  control.id = `sort-${column}`;
  const heading = cell("th", column, "", control);
  if (sort && steps.includes(sort)) heading.setAttribute("aria-sort", sort === column ? "ascending" : "descending");
  return heading;
}

function resultRow(result) {
  const name = element("code", "", result.test);
  const found = result.verdict === "findings" || result.also;
  const itsDefects = addressOf({ view: "defects", search: result.test, tool: result.tool });
  const remark = [result.also, result.reason].filter(Boolean).join(": ");
  return element("tr", "",
    cell("td", "test", "", found ? link(itsDefects, name) : name, remark && element("p", "muted", remark)),
    cell("td", "suite", "", result.suite),
    cell("td", "tool", "", result.tool),
    cell("td", "outcome", result.outcome, result.outcome),
    cell("td", "verdict", "", badge(result.verdict)),
    cell("td", "seconds", "", duration(result.seconds)));
}

VIEWS.results = {
  title: "All results",
  filter: "verdict",
  total: results.length,
  matching: (state) =>
    results.filter((result) => (!state.verdict || result.verdict === state.verdict) && resultMatches(result, state)),
  empty: "This run has no results.",
  draw(matching, { sort }) {
    const head = element("tr", "", Object.entries(COLUMNS).map((column) => columnHeading(column, sort)));
    const body = element("tbody", "");
    const more = paged(body, sorted(matching, sort), resultRow, 100);
    return [element("table", "card", element("thead", "", head), body), more];
  },
};
