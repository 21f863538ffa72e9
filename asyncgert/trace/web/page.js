// Starts the page. The scripts before it share one scope:
//
//   the trace      data.js
//   timelines      rows.js chooses the rows, and panel.js places them
//   drawing        paint.js, with bars.js, memory.js and pen.js
//   around them    trouble.js, tables.js, details.js and search.js, with text.js for their words
//   changes        pointer.js and keys.js hear the user, and view.js has the state that they change

if (tracks.some((track) => track.clock === "wall" && track.lanes.length))
  panels.push(new Panel("wall", "Host"));
if (data.devices.length) panels.push(new Panel("virtual", data.devices.length > 1 ? "Devices" : "Device"));
panels.forEach(listenToPointer);
listenForDoubleClicks();
listenToKeys();
listenToSearch();
$("focus").onclick = () => showRun(-1);
addEventListener("scroll", () => (view.isCursorDescribed ? describeCursor() : view.hovered && hideDetails()));
addEventListener("resize", fitGutter);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);

$("headline").textContent = withMicro(data.texts[data.summaries[-1][0]]);
$("empty").hidden = panels.length > 0;
$("guide").hidden = !panels.length;
fitGutter();
showTrouble();
showRun(-1);
