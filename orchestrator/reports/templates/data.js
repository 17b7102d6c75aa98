// The run, as html.py describes it.
const data = JSON.parse(document.getElementById("data").textContent);
const text = (number) => data.texts[number];

// A tab for each view, in the order in which they are added. A view has:
//   title, total, tone   its tab's text, number and colour
//   filters              the choices, beside the search and the tool, that narrow it
//   matching(state)      its items that pass the filters
//   draw(items, state)   the nodes that show them
//   empty                what to say if it has no item at all
const VIEWS = {};

const CATEGORIES = { unchecked: "Unchecked", failed: "Failed", flaky: "Flaky", excused: "Excused", skipped: "Skipped" };

// `kinds` has all that the filter of results can find it by: its verdict and its categories.
const results = data.results.map((cells) => {
  const [tool, suite, test, outcome, verdict, also, reason] = cells.map(text);
  return { tool, suite, test, outcome, verdict, also, reason, seconds: cells.at(-1), kinds: [verdict] };
});
for (const group of data.resultGroups) {
  for (const position of group.results) results[position].kinds.push(group.category);
}

// Returns a test of whether an item has every word. An item's text is made once, when first needed.
function matcher(partsOf) {
  const made = new Map();
  return (item, state) => {
    if (state.tool && item.tool !== state.tool) return false;
    if (!state.words.length) return true;
    if (!made.has(item)) made.set(item, partsOf(item).flat().join(" ").toLowerCase());
    return state.words.every((word) => made.get(item).includes(word));
  };
}

const resultHasWords = matcher((r) => [
  r.tool, r.suite, r.test, r.outcome, r.also, r.reason, r.kinds, r.kinds.map((kind) => CATEGORIES[kind]),
]);
const resultMatches = (result, state) =>
  (!state.verdict || result.kinds.includes(state.verdict)) && resultHasWords(result, state);
