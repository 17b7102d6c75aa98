// The address holds all that the reader chose, so a link, Back and a reload show the same page.
const CHOICES = ["view", "search", "tool", "status", "verdict", "suite", "test", "sort", "defect"];

function readAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(CHOICES.map((name) => [name, found.get(name) ?? ""]));
}

function addressOf(choices) {
  const chosen = CHOICES.filter((name) => choices[name]).map((name) => [name, choices[name]]);
  return new URL(`#${new URLSearchParams(chosen)}`, location.href).href;
}

// With `replace`, Back skips this step.
function writeAddress(changes, replace = false) {
  const address = addressOf({ ...readAddress(), ...changes });
  if (address === location.href) return;
  if (replace) history.replaceState(history.state, "", address);
  else history.pushState(null, "", address);
}
