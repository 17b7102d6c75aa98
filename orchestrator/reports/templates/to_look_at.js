// Unchecked, failed, flaky, excused and skipped tests, in groups that share a reason.
const OPEN_UP_TO = 3;

const toLookAt = data.resultGroups.flatMap((group) =>
  group.results.map((position, index) => ({ group, result: results[position], repeat: group.repeats[index] })));

const skipped = [...Map.groupBy(results.filter((result) => result.verdict === "skipped"), (result) => result.reason)]
  .toSorted(([, some], [, others]) => others.length - some.length)
  .flatMap(([reason, members]) => {
    const group = { category: "skipped", reason };
    return members.map((result) => ({ group, result }));
  });

function testToLookAt({ group, result, repeat = [] }, alone) {
  const [command, log] = repeat;
  const how = () => [
    command && commandBox(command),
    log && element("p", "muted", "Its log is in the store, at ", element("code", "", log)),
  ];
  return element("div", "test",
    element("code", "", result.test), " ",
    muted([result.suite, result.tool, result.also].filter(Boolean).join(" · ")),
    !group.reason?.includes(result.reason) && element("p", "", result.reason),
    alone ? how() : (command || log) && expandable("fold", "Command and log", how));
}

function resultGroupRow(members, index) {
  const [{ group, result }] = members;
  const names = new Set(members.map((each) => each.result.test));
  const heading = [
    badge(group.category === "flaky" ? "flaky" : ["passed", "unknown"].includes(result.outcome) ? group.category : result.outcome),
    element("span", "", element("b", "", CATEGORIES[group.category]), group.reason && `: ${group.reason}`),
    muted(names.size === 1 ? result.test : count(members.length, "result")),
  ];
  const few = members.length <= OPEN_UP_TO;
  const drawBody = () => {
    const list = element("div", "");
    return [list, paged(list, members, (member) => testToLookAt(member, few), 50)];
  };
  return expandable("row", heading, drawBody, few && index < OPEN_UP_TO && group.category !== "skipped");
}

function resultGroupCard(members) {
  const card = element("div", "card");
  return [card, paged(card, [...Map.groupBy(members, (each) => each.group).values()], resultGroupRow, 50)];
}

function nothingToLookAt() {
  if (!results.length) return "No test ran, so nothing was checked.";
  if (data.hasProblems) return "Some tests have no result, as the top of the page says. The others need no attention.";
  return "No test was unchecked, failed or flaky.";
}

VIEWS.troubles = {
  title: "Tests to look at",
  filters: ["verdict"],
  total: toLookAt.length,
  tone: "warn",
  // A result in two groups is listed only in the one that the filter names.
  matching: (state) => [...toLookAt, ...skipped].filter(({ group, result }) =>
    resultMatches(result, state) && !(Object.hasOwn(CATEGORIES, state.verdict) && group.category !== state.verdict)),
  empty: nothingToLookAt(),
  draw(matching) {
    const { skips, others } = Object.groupBy(matching, ({ group }) => (group.category === "skipped" ? "skips" : "others"));
    return [
      !this.total && element("p", "card empty", this.empty),
      ...(others ? resultGroupCard(others) : []),
      ...(skips ? [element("h2", "", "Skipped ", muted(number(skips.length))), ...resultGroupCard(skips)] : []),
    ];
  },
};
