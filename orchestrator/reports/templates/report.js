// Draws the view that the address names, and turns the reader's choices into a new address.
const CONTROLS = ["search", "tool", "status", "verdict"];
const FILTERS = [...CONTROLS, "suite", "test"];

// With no choice made, the view that explains the verdict.
function viewOf(choices) {
  if (Object.hasOwn(VIEWS, choices.view)) return choices.view;
  const sortedBy = choices.sort.replace(/^-/, "");
  if (choices.defect || choices.status || choices.test || Object.hasOwn(DEFECT_COLUMNS, sortedBy)) return "defects";
  if (choices.verdict || choices.sort) return "results";
  if (toLookAt.length && (data.testsExplainVerdict || !data.defects.length)) return "troubles";
  return data.defects.length ? "defects" : "results";
}

const isFiltered = (view, state) => Boolean(state.words.length || state.tool || view.filters.some((name) => state[name]));
const addressOfTab = (name, state) => addressOf({ ...state, view: name, defect: "" });

function drawTab(name, matches, state) {
  const [tab, view] = [byId(`tab-${name}`), VIEWS[name]];
  const filtered = isFiltered(view, state);
  const shown = filtered ? matches : view.total;
  const label = `${number(shown)}${filtered ? " found" : ""}`;
  tab.replaceChildren(`${view.title} `, badge(label, shown ? view.tone ?? "" : ""));
  tab.href = addressOfTab(name, state);
  tab.ariaCurrent = name === state.view ? "page" : null;
}

// `found` has the matching items of each view.
function nothingFound(found, state) {
  const view = VIEWS[state.view];
  if (!isFiltered(view, state)) return element("p", "card empty", view.empty);
  const elsewhere = Object.keys(VIEWS).filter((name) => found[name].length && isFiltered(VIEWS[name], state));
  const links = elsewhere.map((name) =>
    element("p", "", link(addressOfTab(name, state), `${number(found[name].length)} found in ${VIEWS[name].title}`)));
  return element("div", "card empty", element("p", "", `Nothing ${links.length ? "on this tab " : ""}matches.`), links);
}

function drawView(found, state) {
  const matching = found[state.view];
  const content = matching.length ? VIEWS[state.view].draw(matching, state) : nothingFound(found, state);
  byId("view").dataset.view = state.view;
  byId("view").replaceChildren(element("div", "", content));
  byId("announcement").textContent = `${number(matching.length)} listed`;
}

function drawFilters(state) {
  for (const name of CONTROLS) {
    if (byId(name).value !== state[name]) byId(name).value = state[name];
  }
  for (const name of ["status", "verdict"]) byId(name).hidden = !VIEWS[state.view].filters.includes(name);
  byId("clear").hidden = !FILTERS.some((name) => state[name]);
}

function draw() {
  const choices = readAddress();
  const words = choices.search.toLowerCase().split(/\s+/).filter(Boolean);
  const state = { ...choices, view: viewOf(choices), words };
  const found = Object.fromEntries(Object.entries(VIEWS).map(([name, view]) => [name, view.matching(state)]));
  drawFilters(state);
  for (const name of Object.keys(VIEWS)) drawTab(name, found[name].length, state);
  drawView(found, state);
}

function choose(changes, replace = false) {
  leavePlace();
  writeAddress({ view: viewOf(readAddress()), ...changes, defect: "" }, replace);
  enterStep();
  draw();
  uncover(byId("view"));
}

function showLinkedDefect() {
  const defect = linkedDefect(readAddress());
  const row = defect && byId(`defect-${defect.fingerprint}`);
  if (!row) return uncover(byId("view"));
  row.firstChild.focus({ preventScroll: true });
  row.scrollIntoView();
  uncover(row);
}

function followAddress() {
  leavePlace();
  const place = enterStep();
  draw();
  if (place) restorePlace(place);
  else showLinkedDefect();
}

function offer(id, values) {
  byId(id).append(...[...new Set(values)].map((value) => new Option(value)));
  byId(id).addEventListener("change", () => choose({ [id]: byId(id).value }));
}

byId("tabs").append(...Object.keys(VIEWS).map((name) => Object.assign(element("a"), { id: `tab-${name}` })));
offer("tool", [...results, ...data.defects].map((each) => each.tool).sort());
offer("status", data.defects.flatMap(statusesOf));
offer("verdict", results.flatMap((result) => result.kinds));
// Back undoes a search as a whole, not letter by letter.
byId("search").addEventListener("input", ({ target }) =>
  choose({ search: target.value }, Boolean(readAddress().search)));
byId("clear").addEventListener("click", () => {
  choose(Object.fromEntries(FILTERS.map((name) => [name, ""])));
  byId("search").focus();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("hashchange", followAddress);
byId("toolbar").hidden = false;
followAddress();
