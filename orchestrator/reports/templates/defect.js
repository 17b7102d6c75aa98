// What an opened defect shows.
const TESTS_SHOWN = 5;

const titled = (title, parts) => (parts.length ? [element("h3", "", title), ...parts] : []);

function sighting(runId) {
  const run = data.runs[runId];
  if (!run) return [`run ${runId}`];
  return [
    run.time,
    ...(run.commit ? [" at ", element("code", "", run.commit)] : []),
    run.branch && ` on ${run.branch}`,
    muted(runId === data.runId ? " · this run" : ` · run ${runId}`),
  ];
}

function facts(defect) {
  const { lines = [], newLines, occurrences } = defect;
  const rows = {
    "Not checked": defect.reason,
    Fixed: defect.status === "fixed" && "Its tests were fully checked, and did not show it.",
    "New because": newLines.length && `a known defect now also shows at line ${newLines.join(", ")}`,
    "May be false": defect.mayBeFalse,
    "Suppressed by": defect.suppressedBy,
    Inside: defect.library,
    "Brought by": defect.broughtBy,
    Owner: defect.owner,
    Issue: defect.issue && link(defect.issue, defect.issue),
    "First seen": sighting(defect.first),
    "Last seen": defect.last !== defect.first || defect.group === "unseen" ? sighting(defect.last) : null,
    "Last shown by": defect.group === "unseen" && defect.test,
    Lines: lines.length > 1 && lines.join(", "),
    "Found by": `${defect.tool}, as ${defect.severity === "error" ? "an error" : "a warning"}` +
      (occurrences > 1 ? `, ${number(occurrences)} times` : ""),
    Fingerprint: element("code", "", defect.fingerprint),
  };
  const shown = Object.entries(rows).filter(([, value]) => value);
  return element("dl", "", shown.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function sourceBox(source) {
  const lines = source.lines.map(([line, code]) => {
    const node = element(line === source.line ? "mark" : "span", "", text(code));
    node.dataset.line = line;
    return node;
  });
  return element("div", "box source",
    element("p", "",
      source.label && [badge(source.label, source.label === "new line" ? "new" : "suppressed"), " "],
      element("code", "muted", source.place)),
    source.notice && element("p", "notice", source.notice),
    lines.length && element("pre", "", lines));
}

function stackBox(stretches = []) {
  const parts = stretches.flatMap(({ folded, own, frames }) => {
    const draw = () => frames.map((frame, index) => element("code", own.includes(index) && "own", text(frame)));
    return folded ? expandable("fold", `${count(frames.length, "frame")} of libraries and runtimes`, draw) : draw();
  });
  return parts.length ? [element("div", "box frames", parts)] : [];
}

function testsBox({ tests }) {
  if (!tests) return [];
  const name = (test) => element("code", "", test);
  const rest = tests.slice(TESTS_SHOWN);
  const drawRest = () => {
    const list = element("div", "");
    return [list, paged(list, rest, name, 200)];
  };
  return [element("div", "box names",
    tests.length ? tests.slice(0, TESTS_SHOWN).map(name) : muted("No single test"),
    rest.length && expandable("fold", `${number(rest.length)} more`, drawRest))];
}

function recordFold({ record, log }) {
  const draw = () => [
    element("pre", "box", record.map(text).join("\n")),
    log && element("p", "muted", "The whole log is in the store, at ", element("code", "", log)),
  ];
  return record?.length && expandable("fold record", "The sanitizer's own record", draw);
}

function defectBody(defect) {
  const sources = (defect.sources ?? []).filter((each) => each.lines.length || each.notice || each.label);
  return [
    element("div", "lead",
      element("p", "", defect.message ?? "Not seen in this run."),
      copyButton("Copy link", addressOf({ defect: defect.fingerprint }))),
    facts(defect),
    ...titled(defect.group === "unseen" ? "Source, when last seen" : "Source", sources.map(sourceBox)),
    ...titled("Device stack", stackBox(defect.device)),
    ...titled("Host stack", stackBox(defect.host)),
    ...titled(`Tests in ${defect.suites?.join(", ")}`, testsBox(defect)),
    ...titled("To repeat it, from the root of a checkout", defect.command ? [commandBox(defect.command)] : []),
    ...titled("To check a fix", defect.command ? [commandBox(`cudasan-batch verify ${defect.fingerprint}`)] : []),
    ...titled("Its source and stacks are not on this page. To see them",
      defect.record ? [] : [commandBox(`cudasan-batch show ${defect.fingerprint}`)]),
    recordFold(defect),
  ];
}
