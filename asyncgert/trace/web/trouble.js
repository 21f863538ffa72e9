// The list at the top of the page: failures, collectives that lack a rank, and findings.

const MOST_FINDINGS = 200;
const MOST_OPERATIONS = 8; // of one finding, with a button each

function showTrouble() {
  const { counts, tables, findings } = data.trouble;
  $("trouble").hidden = !counts;
  if (!counts) return;
  document.title = `${counts} · ${document.title}`;
  $("trouble").querySelector("summary").textContent = counts;
  const follow = (item) => {
    showRunOf(item);
    visit(item);
  };
  $("failures").append(...tables.map((table) => summaryTable(table, follow)));
  const troubled = [...items.name.keys()].filter(isTrouble);
  for (const text of findings.slice(0, MOST_FINDINGS)) {
    const spans = troubled.filter((span) => isInFinding(span, text));
    $("findings").append(findingCard(text, spans.slice(0, MOST_OPERATIONS)));
  }
  const more = findings.length - MOST_FINDINGS;
  if (more > 0)
    $("findings").append(element("p", `And ${showCount(more)} more, which trace.summary() lists.`));
}

/** An operation has the texts of its findings. A replayed step has only the line at which it raised. */
function isInFinding(span, text) {
  const { finding, raised_at: line } = items.details[span];
  if (finding) return `\n${finding}\n`.includes(`\n${text}\n`);
  return items.kind[span] === "step" && text.startsWith("exception") && text.includes(`${line}:`);
}

/** A click goes to all of its operations, and each has a button too. */
function findingCard(text, spans) {
  const card = element("div", element("pre", text), spans.length ? "finding linked" : "finding");
  if (!spans.length) return card;
  card.firstChild.onclick = () => getSelection().isCollapsed && visit(...spans);
  const buttons = spans.map((span) => {
    const label = `${shorten(items.title[span], 32)} on ${shorten(items.track[span].name, 32)}`;
    return Object.assign(element("button", label), { onclick: () => visit(span) });
  });
  card.append(element("p", ["Go to", ...buttons]));
  return card;
}
