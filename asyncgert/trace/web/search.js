// The search box. It looks in the run that is shown, and in the whole trace if that has no match.

const search = { found: [], areElsewhere: false };
const query = () => $("search").value.trim().toLowerCase();

function findMatches() {
  const wanted = query();
  const known = new Map(); // most items repeat a few texts
  const has = (text) => {
    if (typeof text !== "string") return false;
    if (!known.has(text)) known.set(text, text.toLowerCase().includes(wanted));
    return known.get(text);
  };
  const matches = (item) => {
    const details = items.details[item];
    const isOfThatKind = items.kind[item] === wanted || (wanted === "finding" && "finding" in details);
    const texts = [items.title[item], items.outcome[item], details.error, details.raised_at, details.message];
    return isOfThatKind || texts.some(has) || (!isRun(item) && has(items.track[item].name));
  };
  const all = wanted ? [...items.title.keys()].filter(matches) : [];
  const here = all.filter(isInView);
  const found = here.length ? here : all;
  search.found = found.filter(isRun).concat(found.filter((item) => !isRun(item)));
  search.areElsewhere = found !== here;
  view.matches = wanted ? new Set(found) : null;
  countMatches();
  redrawAll();
}

/** `at` is the place of the match that was gone to. */
function countMatches(at = -1) {
  const { length } = search.found;
  const count = `${showCount(length)} ${length === 1 ? "match" : "matches"}`;
  const words =
    at >= 0
      ? `${showCount(at + 1)} of ${showCount(length)}`
      : count + (search.areElsewhere ? " elsewhere" : "");
  $("count").textContent = !view.matches ? "" : length ? words : "No match";
  $("previous").disabled = $("next").disabled = !length;
}

function stepThroughMatches(step) {
  const { found } = search;
  if (!found.length) return;
  const at = found.indexOf(view.cursor?.item);
  const item = found.at(at < 0 ? Math.min(step, 0) : (at + step) % found.length);
  goTo(item); // which searches again if it has to leave the run
  countMatches(search.found.indexOf(item));
}

/** The slowest run that has the whole query as its label. */
function runWithThatLabel() {
  const runs = search.found.filter((item) => isRun(item) && items.title[item].toLowerCase() === query());
  return nearest(runs, (run) => -durationOf(run), Infinity);
}

function listenToSearch() {
  $("search").oninput = () => {
    view.cursor = null;
    hideDetails();
    findMatches();
  };
  $("search").onkeydown = (event) => {
    if (event.key === "Escape") {
      $("search").value = "";
      $("search").blur(); // so that the keys move the timeline again
      findMatches();
    }
    if (event.key !== "Enter") return;
    event.preventDefault();
    const run = view.cursor ? undefined : runWithThatLabel();
    if (run === undefined) return stepThroughMatches(event.shiftKey ? -1 : 1);
    $("search").value = "";
    showRun(run);
    visit(run);
  };
  $("previous").onclick = () => stepThroughMatches(-1);
  $("next").onclick = () => stepThroughMatches(1);
}
