// The summary's tables. Python has made them for the whole trace and for each run, and page.py packed them.

const MOST_TAB_STOPS = 12; // in a table; the arrow keys reach its other rows

function showTables() {
  const summary = data.summaries[runPlace(view.run)];
  const [headline, ...tables] = summary ?? [];
  const lacking =
    "This trace has so many runs that only the failed and the slowest have tables here. " +
    "For this one's, call trace.summary() with its label.";
  $("scope").hidden = view.run < 0;
  $("scope").textContent = summary ? shorten(withMicro(data.texts[headline]), 200) : lacking;
  const follow = (item) => {
    if (isRun(item)) showRunOf(item);
    visit(item);
  };
  $("tables").replaceChildren(...tables.map((table) => summaryTable(table, follow)));
}

/** `follow` is called with the item of a row that was chosen. */
function summaryTable([head, note, ...rows], follow) {
  const [title, names, figures] = JSON.parse(data.texts[head]);
  const cell = (tag, text, column) => {
    if (column >= names.length) return element(tag, withMicro(text), "figure");
    const node = element(tag, shorten(text, roomInWindow()), text.length > 24 ? "long" : "");
    if (node.textContent !== text) node.title = text;
    return node;
  };
  const body = rows.map(([item, ...cells], at) => {
    const row = element(
      "tr",
      cells.map((text, column) => cell("td", data.texts[text], column)),
    );
    row.tabIndex = at < MOST_TAB_STOPS ? 0 : -1;
    row.onclick = () => getSelection().isCollapsed && follow(item); // or its text is being copied
    row.onkeydown = (event) => {
      const neighbour = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling }[event.key];
      if (neighbour) neighbour.focus();
      else if (event.key === "Enter" || event.key === " ") follow(item);
      else return;
      event.preventDefault();
    };
    return row;
  });
  const headers = element(
    "tr",
    [...names, ...figures].map((text, column) => cell("th", text, column)),
  );
  const table = element("table", [element("thead", headers), element("tbody", body)]);
  const words = shorten(withMicro(data.texts[note]), 300);
  return element("section", [element("h2", title), table, words ? element("p", words) : []].flat());
}
