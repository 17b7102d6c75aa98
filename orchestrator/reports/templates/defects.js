// The list of defects.
const DEFECT_GROUPS = {
  new: "New and reopened",
  known: "Known",
  nvidia: "Inside NVIDIA's libraries",
  unseen: "Not seen in this run",
  suppressed: "Suppressed",
};
const DEFECTS_PER_PAGE = 100;

const defectMatches = matcher((d) => [
  d.fingerprint, d.status, d.tool, d.kind, d.place, d.message, d.library, d.suppressedBy, d.suites, d.tests,
  d.owner, d.issue, d.broughtBy,
  (d.sources ?? []).map((source) => source.place),
  [...(d.device ?? []), ...(d.host ?? [])].flatMap((stretch) => stretch.frames.map(text)),
]);

// A fingerprint in an address may be cut short, as on the command line.
const linkedDefect = ({ defect }) =>
  defect && data.defects.find((each) => each.fingerprint.startsWith(defect));

function testsHit({ tests }) {
  if (!tests) return "";
  return tests.length === 1 ? tests[0] : tests.length ? count(tests.length, "test") : "no single test";
}

function defectRow(defect, open) {
  const heading = [
    badge(defect.status), element("b", "", defect.kind), element("code", "", defect.place),
    muted([testsHit(defect), defect.owner].filter(Boolean).join(" · ")),
  ];
  const row = expandable("row", heading, () => defectBody(defect), open);
  row.id = `defect-${defect.fingerprint}`;
  row.firstChild.addEventListener("click", () => {
    if (!row.open) writeAddress({ defect: defect.fingerprint }, Boolean(readAddress().defect));
    else if (linkedDefect(readAddress()) === defect) writeAddress({ defect: "" }, true);
  });
  return row;
}

function defectGroup(title, defects, opened) {
  const card = element("div", "card");
  // A defect far down a long list goes first, so that the rows before it need not be drawn.
  const far = defects.indexOf(opened) >= DEFECTS_PER_PAGE;
  const listed = far ? [opened, ...defects.filter((each) => each !== opened)] : defects;
  const more = paged(card, listed, (defect) => defectRow(defect, defect === opened), DEFECTS_PER_PAGE);
  return [element("h2", "", `${title} `, muted(number(defects.length))), card, more];
}

VIEWS.defects = {
  title: "Defects",
  filter: "status",
  total: data.defects.filter((defect) => ["new", "known", "nvidia"].includes(defect.group)).length,
  tone: data.defects.some((defect) => ["new", "reopened"].includes(defect.status)) ? "bad" : "warn",
  matching: (state) =>
    data.defects.filter((d) => (!state.status || d.status === state.status) && defectMatches(d, state)),
  empty: "This run found no defect.",
  draw(matching, state) {
    const opened = linkedDefect(state) || (matching.length === 1 && matching[0]);
    const missing = state.defect && !linkedDefect(state);
    return [
      missing && element("p", "warning", `This run has no defect ${state.defect}.`),
      !this.total && element("p", "card empty", this.empty),
      ...Object.entries(DEFECT_GROUPS).flatMap(([group, title]) => {
        const defects = matching.filter((defect) => defect.group === group);
        return defects.length ? defectGroup(title, defects, opened) : [];
      }),
    ];
  },
};
