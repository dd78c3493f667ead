// Draws each chart of the page from its description. plotly reads tags in text, so text is escaped.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function trace(line) {
  const shared = {x: line.x, y: line.y, name: plain(line.label), meta: {run: line.run}};
  shared.showlegend = line.run === null;
  shared.hovertemplate = "%{fullData.name}<br>%{x}: %{y:.4~g}<extra></extra>";
  if (line.style === "bar") return {...shared, type: "bar", marker: {color: line.color}};
  const star = {symbol: "star", size: 11, line: {color: "#222", width: 1}};
  return {
    ...shared,
    mode: {dots: "lines+markers", star: "markers"}[line.style] || "lines",
    opacity: line.style === "pale" ? (line.run === null ? 0.4 : 0.2) : 1,
    line: {color: line.color, width: 1.5, dash: line.style === "dashed" ? "dot" : "solid"},
    marker: {color: line.color, size: 5, ...(line.style === "star" ? star : {})},
  };
}

const plots = [...document.querySelectorAll(".chart")];
for (const plot of plots) {
  const chart = JSON.parse(plot.dataset.chart);
  const isBars = chart.lines.some((line) => line.style === "bar");
  const keys = chart.lines.filter((line) => line.run === null).length;
  const legendHeight = keys > 1 ? Math.min(150, 22 * Math.ceil(keys * 170 / plot.clientWidth)) : 0;
  const axis = (title) => ({title: {text: plain(title), standoff: 6}, gridcolor: "#eee", zeroline: false});
  plot.style.height = `${290 + legendHeight}px`;
  Plotly.newPlot(plot, chart.lines.map(trace), {
    margin: {l: 58, r: 8, t: 26, b: 44 + legendHeight},
    xaxis: {...axis(chart.x_title), type: isBars ? "category" : "linear"},
    yaxis: {...axis(chart.y_title), type: chart.is_log ? "log" : "linear", range: chart.y_range},
    barmode: "stack",
    hovermode: "closest",
    showlegend: keys > 1,
    legend: {orientation: "h", y: -0.2, yanchor: "top", traceorder: "normal"},
    font: {family: "system-ui, sans-serif", size: 12},
  }, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
  });
}

const boxes = [...document.querySelectorAll(".runs input")];
function showChosenRuns() {
  for (const plot of plots) {
    const runs = plot.data.map((each) => each.meta.run);
    if (runs.some((run) => run !== null)) {
      Plotly.restyle(plot, {visible: runs.map((run) => boxes[run].checked)});
    }
  }
}
boxes.forEach((box) => box.addEventListener("change", showChosenRuns));
for (const button of document.querySelectorAll(".runs button")) {
  button.addEventListener("click", () => {
    boxes.forEach((box) => { box.checked = button.value === "all"; });
    showChosenRuns();
  });
}
