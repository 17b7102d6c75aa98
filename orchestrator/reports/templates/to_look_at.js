// Unchecked, failed, flaky and excused tests, in groups that share a reason.
const CATEGORIES = { unchecked: "Not checked", failed: "Failed", flaky: "Flaky", excused: "Excused" };
const OPEN_UP_TO = 3;

const toLookAt = data.resultGroups.flatMap((group) =>
  group.results.map((position, index) => ({ group, result: results[position], repeat: group.repeats[index] })));

function testToLookAt({ result, repeat = [] }, alone) {
  const [command, log] = repeat;
  const how = () => [
    command && commandBox(command),
    log && element("p", "muted", "Its log is in the store, at ", element("code", "", log)),
  ];
  return element("div", "test",
    element("code", "", result.test), " ",
    muted([result.suite, result.tool, result.also].filter(Boolean).join(" · ")),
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
  return expandable("row", heading, drawBody, few && index < OPEN_UP_TO);
}

VIEWS.troubles = {
  title: "Tests to look at",
  total: toLookAt.length,
  tone: "warn",
  matching: (state) => toLookAt.filter(({ result }) => resultMatches(result, state)),
  empty: "No test was unchecked, failed or flaky.",
  draw(matching) {
    const card = element("div", "card");
    return [card, paged(card, [...Map.groupBy(matching, (each) => each.group).values()], resultGroupRow, 50)];
  },
};
