// The table of all results.
const RESULT_COLUMNS = {
  test: { title: "Test" },
  suite: { title: "Suite" },
  tool: { title: "Tool" },
  outcome: { title: "Outcome" },
  verdict: { title: "Verdict" },
  seconds: { title: "Duration", largestFirst: true },
};

function duration(seconds) {
  if (seconds === null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 100 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

function columnHeading(name, sort) {
  const control = sortButton(name, RESULT_COLUMNS[name], sort);
  const heading = cell("th", name, "", control);
  if (control.dataset.order) heading.setAttribute("aria-sort", control.dataset.order);
  return heading;
}

function resultRow(result) {
  const name = element("code", "", result.test);
  const found = result.verdict === "findings" || result.also;
  const itsDefects = addressOf({ view: "defects", suite: result.suite, test: result.test, tool: result.tool });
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
  filters: ["verdict"],
  total: results.length,
  matching: (state) => results.filter((result) => resultMatches(result, state)),
  empty: "This run has no results.",
  draw(matching, { sort }) {
    const head = element("tr", "", Object.keys(RESULT_COLUMNS).map((name) => columnHeading(name, sort)));
    const body = element("tbody", "");
    const more = paged(body, sorted(matching, RESULT_COLUMNS, sort), resultRow, 100);
    return [element("table", "card", element("thead", "", head), body), more];
  },
};
