// Keeps the reader's place, and keeps what the reader went to from under the toolbar.

// The toolbar stays in sight on a wide screen, and its height depends on the width.
function uncover(node) {
  const below = Math.max(0, byId("toolbar").getBoundingClientRect().bottom);
  const top = node.getBoundingClientRect().top;
  if (top < below) scrollBy(0, Math.floor(top - below));
}

// A row must not move under the mouse during a click, so only the keyboard's focus counts.
byId("view").addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && uncover(target));

// For each step of the browser's history, the list as the reader left it, with its open rows.
const places = new Map();
let currentStep = null;

function leavePlace() {
  places.set(currentStep, { list: byId("view").firstElementChild, top: scrollY, focused: document.activeElement });
}

// Returns the place at which the reader left this step, if the reader has come back to it.
function enterStep() {
  if (!history.state) history.replaceState({ step: Math.random() }, "");
  currentStep = history.state.step;
  return places.get(currentStep);
}

function restorePlace({ list, top, focused }) {
  byId("view").replaceChildren(list);
  focused.focus({ preventScroll: true });
  scrollTo(0, top);
}

// The browser would scroll before the list is back, and away from the defect that an address names.
history.scrollRestoration = "manual";
