// The parts that every view is built from.
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

// Everything from the data goes in as text, never as markup. Children that are empty are left out.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter(Boolean));
  return node;
}

const badge = (word, tone = word) => element("span", `badge ${tone}`, word);
const muted = (...children) => element("span", "muted", ...children);
const link = (href, ...children) => Object.assign(element("a", "", ...children), { href });

function cell(tag, column, className, ...children) {
  const node = element(tag, className, ...children);
  node.dataset.column = column;
  return node;
}

function button(className, label, action) {
  const node = element("button", className, label);
  node.type = "button";
  node.addEventListener("click", action);
  return node;
}

// navigator.clipboard is missing on plain HTTP, which is how many CI servers show a report.
function copy(content) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", content);
    event.preventDefault();
  };
  document.addEventListener("copy", write);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", write);
  return copied;
}

function copyButton(label, content) {
  const node = button("small", label, () => {
    node.textContent = byId("announcement").textContent = copy(content) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

const commandBox = (command) =>
  element("div", "box command", element("pre", "", command), copyButton("Copy", command));

// A <details> whose body is drawn when it is first opened.
function expandable(className, heading, drawBody, open = false) {
  const node = element("details", className, element("summary", "", heading));
  const fill = () => node.childElementCount === 1 && node.append(element("div", "", drawBody()));
  node.addEventListener("toggle", fill);
  if (open) {
    node.open = true;
    fill();
  }
  return node;
}

// Draws `items` into `container` a page at a time, and returns the button that adds the next page.
function paged(container, items, draw, pageSize) {
  let drawn = 0;
  const extend = () => {
    const nodes = items.slice(drawn, drawn + pageSize).map((item, offset) => draw(item, drawn + offset));
    container.append(...nodes);
    drawn += nodes.length;
    more.hidden = drawn >= items.length;
    more.textContent = `Show more (${number(items.length - drawn)} left)`;
    return nodes[0];
  };
  const more = button("more", "", () => {
    const first = extend();
    const target = first.querySelector("summary") ?? Object.assign(first, { tabIndex: -1 });
    target.focus({ preventScroll: true });
  });
  extend();
  return more;
}
