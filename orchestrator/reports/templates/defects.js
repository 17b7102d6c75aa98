// The list of defects.
const SECTIONS = {
  new: "New and reopened",
  known: "Known",
  unseen: "Not seen in this run",
  suppressed: "Suppressed",
};
const DEFECT_COLUMNS = {
  status: { title: "Status" },
  place: { title: "Defect and place" },
  access: { title: "Access" },
  distance: { title: "Distance", value: (defect) => defect.bytes, largestFirst: true },
  tests: { title: "Tests", value: (defect) => defect.tests?.length, largestFirst: true },
  first: { title: "First seen" },
};
const DEFECTS_PER_PAGE = 100;

// The filter "new" also finds a defect that has come back.
const statusesOf = ({ status }) => (status === "reopened" ? ["new", status] : [status]);

function labelsOf(defect) {
  return [
    ...statusesOf(defect),
    defect.status === "persisting" && SECTIONS.known,
    defect.section === "unseen" && SECTIONS.unseen,
    defect.cameBack && "came back",
    defect.mayBeFalse && "may be false",
    defect.afterFault && "seen after the fault",
    defect.library && "inside NVIDIA's libraries",
    defect.tests?.length === 0 && "no single test",
  ].filter(Boolean);
}

function wordsOfFinding(finding) {
  const frames = [...finding.device, ...finding.host].flatMap((stretch) => stretch.frames);
  return [finding.headline, finding.place, ...[...finding.details, ...frames].map(text)];
}

const defectHasWords = matcher((d) => [
  d.fingerprint, d.tool, d.kind, d.severity, d.headline, d.place, d.access, d.distance, d.library, d.suppressedBy,
  d.reason, d.suites, d.tests, d.owner, d.issue, d.broughtBy, data.runs[d.first].day,
  labelsOf(d), (d.findings ?? []).flatMap(wordsOfFinding),
]);

function defectMatches(defect, state) {
  if (state.status && !statusesOf(defect).includes(state.status)) return false;
  if (state.suite && !defect.suites?.includes(state.suite)) return false;
  if (state.test && !defect.tests?.includes(state.test)) return false;
  return defectHasWords(defect, state);
}

// A fingerprint in an address may be cut short, as on the command line.
const linkedDefect = ({ defect }) =>
  defect && data.defects.find((each) => each.fingerprint.startsWith(defect));

function defectHeading(defect) {
  const { tests, library, owner } = defect;
  const remarks = [defect.kind, library && `NVIDIA's ${library}`, owner].filter(Boolean);
  // A narrow screen has no columns, so there the number needs its noun.
  const unit = element("span", "unit", tests?.length === 1 ? " test" : " tests");
  return [
    badge(defect.status),
    element("span", "what",
      element("b", "", defect.headline),
      element("span", "", element("code", "", defect.place), muted(` · ${remarks.join(" · ")}`))),
    cell("span", "access", "", defect.access),
    cell("span", "distance", "", defect.distance),
    cell("span", "tests", "", tests?.length && [number(tests.length), unit]),
    cell("span", "first", "muted", data.runs[defect.first].day),
  ];
}

function defectRow(defect, open) {
  const row = expandable("row defect", defectHeading(defect), () => defectBody(defect), open);
  row.id = `defect-${defect.fingerprint}`;
  row.firstChild.addEventListener("click", () => {
    if (!row.open) writeAddress({ defect: defect.fingerprint }, true);
    else if (linkedDefect(readAddress()) === defect) writeAddress({ defect: "" }, true);
  });
  return row;
}

// In the report's own order, a group is introduced, and a defect is indented under its fault.
function rowInOrder(row, defect, before) {
  const faultAbove = before?.afterFault ?? before?.fingerprint;
  row.classList.toggle("behind", Boolean(defect.afterFault) && [before?.fingerprint, faultAbove].includes(defect.afterFault));
  row.classList.toggle("grouped", Boolean(defect.group));
  const opensGroup = defect.group && defect.group !== before?.group;
  return opensGroup ? element("div", "", element("p", "group", defect.group), row) : row;
}

function defectSection(title, defects, opened, sort) {
  const headings = Object.entries(DEFECT_COLUMNS).map(([name, column]) => sortButton(name, column, sort));
  const card = element("div", "card", element("div", "headings", headings));
  const ordered = sorted(defects, DEFECT_COLUMNS, sort);
  // A defect far down a long list goes first, so that the rows before it need not be drawn.
  const far = ordered.indexOf(opened) >= DEFECTS_PER_PAGE;
  const listed = far ? [opened, ...ordered.filter((each) => each !== opened)] : ordered;
  const draw = (defect, index) => {
    const row = defectRow(defect, defect === opened);
    return ordered === defects ? rowInOrder(row, defect, listed[index - 1]) : row;
  };
  return [element("h2", "", `${title} `, muted(number(defects.length))), card, paged(card, listed, draw, DEFECTS_PER_PAGE)];
}

VIEWS.defects = {
  title: "Defects",
  filters: ["status", "suite", "test"],
  total: data.defects.filter((defect) => ["new", "known"].includes(defect.section)).length,
  tone: data.defects.some((defect) => defect.section === "new") ? "bad" : "warn",
  matching: (state) => data.defects.filter((defect) => defectMatches(defect, state)),
  empty: results.length ? "This run found no defect." : "No test ran, so no defect could be found.",
  draw(matching, state) {
    const opened = linkedDefect(state) || (matching.length === 1 && matching[0]);
    const missing = state.defect && !linkedDefect(state);
    return [
      missing && element("p", "warning", `This run has no defect ${state.defect}.`),
      state.test && element("p", "only-test", "Only the defects of the test ", element("code", "", state.test)),
      !this.total && element("p", "card empty", this.empty),
      ...Object.entries(SECTIONS).flatMap(([section, title]) => {
        const defects = matching.filter((defect) => defect.section === section);
        return defects.length ? defectSection(title, defects, opened, state.sort) : [];
      }),
    ];
  },
};
