// Sorting by a column. A column has a title, and may have:
//   value(row)     what it sorts by, if that is not the row's field of the column's name
//   largestFirst   whether the first click sorts it downwards
const collator = new Intl.Collator("en", { numeric: true });

// `sort` is a column's name, after a minus if descending. A row with no value goes last.
function sorted(rows, columns, sort) {
  const [name, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  if (!Object.hasOwn(columns, name)) return rows;
  const valueOf = columns[name].value ?? ((row) => row[name]);
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  const { valued = [], blank = [] } = Object.groupBy(rows, (row) => (valueOf(row) == null ? "blank" : "valued"));
  return [...valued.sort((a, b) => sign * compare(valueOf(a), valueOf(b))), ...blank];
}

// A click sorts, the next reverses, and the third goes back to the report's own order.
function sortButton(name, column, sort) {
  const steps = column.largestFirst ? [`-${name}`, name, ""] : [name, `-${name}`, ""];
  const control = button("sort", column.title, () => {
    // Each list of a view has such a button, and the reader stays at this one's list.
    const alike = () => [...document.querySelectorAll(`[data-sorts=${name}]`)];
    const position = alike().indexOf(control);
    choose({ sort: steps[(steps.indexOf(sort) + 1) % steps.length] });
    alike()[position].focus();
  });
  control.dataset.sorts = name;
  if (sort && steps.includes(sort)) control.dataset.order = sort === name ? "ascending" : "descending";
  return control;
}
