// Draws the view that the address names, and turns the reader's choices into a new address.
const FILTERS = ["search", "tool", "status", "verdict"];

// With no choice made, the view that explains the verdict.
function viewOf(choices) {
  if (Object.hasOwn(VIEWS, choices.view)) return choices.view;
  if (choices.defect || choices.status) return "defects";
  if (choices.verdict || choices.sort) return "results";
  if (toLookAt.length && (data.testsExplainVerdict || !data.defects.length)) return "troubles";
  return data.defects.length ? "defects" : "results";
}

const isFiltered = (view, state) => Boolean(state.words.length || state.tool || state[view.filter]);

function drawTab(name, matches, state) {
  const [tab, view] = [byId(`tab-${name}`), VIEWS[name]];
  const filtered = isFiltered(view, state);
  const shown = filtered ? matches : view.total;
  const label = `${number(shown)}${filtered ? " found" : ""}`;
  tab.replaceChildren(`${view.title} `, badge(label, shown ? view.tone ?? "" : ""));
  tab.href = addressOf({ ...state, view: name, defect: "" });
  tab.ariaCurrent = name === state.view ? "page" : null;
}

function drawView(matching, state) {
  const view = VIEWS[state.view];
  const empty = element("p", "card empty", isFiltered(view, state) ? "Nothing here matches." : view.empty);
  byId("view").dataset.view = state.view;
  byId("view").replaceChildren(element("div", "", matching.length ? view.draw(matching, state) : empty));
  byId("announcement").textContent = `${number(matching.length)} listed`;
}

function drawFilters(state) {
  for (const name of FILTERS) {
    if (byId(name).value !== state[name]) byId(name).value = state[name];
  }
  for (const name of ["status", "verdict"]) byId(name).hidden = VIEWS[state.view].filter !== name;
  byId("clear").hidden = !FILTERS.some((name) => state[name]);
}

function draw() {
  const choices = readAddress();
  const words = choices.search.toLowerCase().split(/\s+/).filter(Boolean);
  const state = { ...choices, view: viewOf(choices), words };
  drawFilters(state);
  for (const [name, view] of Object.entries(VIEWS)) {
    const matching = view.matching(state);
    drawTab(name, matching.length, state);
    if (name === state.view) drawView(matching, state);
  }
}

function choose(changes, replace = false) {
  writeAddress({ view: viewOf(readAddress()), ...changes, defect: "" }, replace);
  draw();
  showTop();
}

// The toolbar stays in sight, so a list may have been drawn with its start scrolled away.
function showTop() {
  const below = byId("toolbar").getBoundingClientRect().bottom;
  const top = byId("view").getBoundingClientRect().top;
  if (top < below) scrollBy(0, top - below);
}

function followAddress() {
  draw();
  const defect = linkedDefect(readAddress());
  const row = defect && byId(`defect-${defect.fingerprint}`);
  if (!row) return showTop();
  row.firstChild.focus({ preventScroll: true });
  row.scrollIntoView();
}

function offer(id, values) {
  byId(id).append(...[...new Set(values)].map((value) => new Option(value)));
  byId(id).addEventListener("change", () => choose({ [id]: byId(id).value }));
}

byId("tabs").append(...Object.keys(VIEWS).map((name) => Object.assign(element("a"), { id: `tab-${name}` })));
offer("tool", [...results, ...data.defects].map((each) => each.tool).sort());
offer("status", data.defects.map((defect) => defect.status));
offer("verdict", results.map((result) => result.verdict));
// Back undoes a search as a whole, not letter by letter.
byId("search").addEventListener("input", ({ target }) =>
  choose({ search: target.value }, Boolean(readAddress().search)));
byId("clear").addEventListener("click", () => {
  choose(Object.fromEntries(FILTERS.map((name) => [name, ""])));
  byId("search").focus();
});
byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("hashchange", followAddress);
// After a reload, the browser would scroll away from the defect that the address names.
history.scrollRestoration = "manual";
followAddress();
