// What an opened defect shows.
const TESTS_SHOWN = 5;

const titled = (title, parts) => (parts.length ? [element("h3", "", title), ...parts] : []);

function sighting(runId) {
  const run = data.runs[runId];
  if (!run) return [`run ${runId}`];
  return [
    `${run.day} ${run.time}`,
    ...(run.commit ? [" at ", element("code", "", run.commit)] : []),
    run.branch && ` on ${run.branch}`,
    muted(runId === data.runId ? " · this run" : ` · run ${runId}`),
  ];
}

function cameBack({ run, commits }) {
  return [...sighting(run), commits && element("p", "", "with the commits ", element("code", "", commits))];
}

function afterFault(fingerprint) {
  const fault = link(addressOf({ defect: fingerprint }), element("code", "", fingerprint));
  return ["the fault ", fault, ", which may be its cause. Fix that first."];
}

function facts(defect) {
  const isUnseen = defect.section === "unseen";
  const { lines = [], newLines, occurrences } = defect;
  const rows = {
    "Open because": defect.reason,
    Fixed: defect.status === "fixed" && "Its tests were complete, did not end early, and did not show it.",
    "New because": newLines.length && `a known defect now also shows at line ${newLines.join(", ")}`,
    "Seen after": defect.afterFault && afterFault(defect.afterFault),
    "May be false": defect.mayBeFalse,
    "Suppressed by": defect.suppressedBy,
    Inside: defect.library && `NVIDIA's ${defect.library}`,
    "Brought by": defect.broughtBy,
    Owner: defect.owner,
    Issue: defect.issue && link(defect.issue, defect.issue),
    "First seen": sighting(defect.first),
    "Came back": defect.cameBack && cameBack(defect.cameBack),
    "Last seen": defect.last !== defect.first || isUnseen ? sighting(defect.last) : null,
    "Last shown by": isUnseen && defect.findings?.[0].test,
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
      source.label && [badge(source.label, "suppressed"), " "],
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

// The headline is in the row above.
const explanation = ({ place, details = [] }) =>
  element("div", "", element("p", "", place), details.map((sentence) => element("p", "", text(sentence))));

function evidence(finding, sourceTitle) {
  const sources = finding.sources.filter((each) => each.lines.length || each.notice || each.label);
  return [
    ...titled(sourceTitle, sources.map(sourceBox)),
    ...titled("Device stack", stackBox(finding.device)),
    ...titled("Host stack", stackBox(finding.host)),
  ];
}

const commandTo = (title, command) => titled(title, command ? [commandBox(command)] : []);
const repeatBox = (finding) => commandTo("To repeat it, from the root of a checkout", finding.command);

function otherLine(finding, defect) {
  const heading = [
    defect.newLines.includes(finding.line) && badge("new"),
    ` ${finding.line ? `Line ${finding.line}` : "No line"}: ${finding.headline}`,
  ];
  const draw = () => [
    explanation(finding),
    finding.test && element("p", "muted", "shown by ", element("code", "", finding.test)),
    ...evidence(finding, "Source"),
    ...repeatBox(finding),
    recordFold(finding),
  ];
  return expandable("fold other-line", heading, draw);
}

// A defect far down a long list has no findings, so that the page stays small.
function defectBody(defect) {
  const [first, ...others] = defect.findings ?? [];
  const command = (name) => `cudasan-batch ${name} ${defect.fingerprint}`;
  return [
    element("div", "lead",
      explanation(first ?? defect),
      copyButton("Copy link", addressOf({ defect: defect.fingerprint }))),
    facts(defect),
    ...(first ? evidence(first, defect.section === "unseen" ? "Source, when last seen" : "Source") : []),
    ...titled(`Tests in ${defect.suites?.join(", ")}`, testsBox(defect)),
    ...(first ? repeatBox(first) : commandTo("Its source and stacks are not on this page. To see them", command("show"))),
    ...commandTo("To check a fix", defect.canVerify && command("verify")),
    first && recordFold(first),
    ...titled("Its other lines", others.map((finding) => otherLine(finding, defect))),
  ];
}
