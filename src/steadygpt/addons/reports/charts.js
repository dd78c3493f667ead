// Draws each chart of the page with plotly, from the `Chart` of charts.py in its `data-chart`.

const CHART_HEIGHT_PX = 290;
const LEGEND_ROW_HEIGHT_PX = 22;
const LEGEND_ENTRY_WIDTH_PX = 170;
const TALLEST_LEGEND_PX = 150;

const PLOTLY_OPTIONS = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
};

/** Escape text for plotly, which reads HTML tags in it. A run's name may hold anything. */
function escaped(text) {
  return text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
}

/** Tell whether a line belongs to one of several runs. Checkboxes stand for their legend. */
function isOfOneOfSeveralRuns(line) {
  return line.run_index !== null;
}

/** Turn a line of a chart into a plotly trace, in the line's style. */
function traceOf(line) {
  const trace = {
    x: line.x,
    y: line.y,
    name: escaped(line.label),
    meta: {runIndex: line.run_index},
    showlegend: !isOfOneOfSeveralRuns(line),
    hovertemplate: "%{fullData.name}<br>%{x}: %{y:.4~g}<extra></extra>",
  };
  if (line.style === "bar") {
    return {...trace, type: "bar", marker: {color: line.color}};
  }

  // Begin with a plain line, and change what its style asks for.
  trace.mode = "lines";
  trace.line = {color: line.color, width: 1.5};
  trace.marker = {color: line.color, size: 5};
  if (line.style === "pale") {
    trace.opacity = isOfOneOfSeveralRuns(line) ? 0.2 : 0.4;
  } else if (line.style === "dots") {
    trace.mode = "lines+markers";
  } else if (line.style === "dashed") {
    trace.line.dash = "dot";
  } else if (line.style === "star") {
    trace.mode = "markers";
    trace.marker = {color: line.color, size: 11, symbol: "star", line: {color: "#222", width: 1}};
  }
  return trace;
}

/** Return the room that a legend needs below a chart of this width. One entry needs no legend. */
function legendHeightPx(chart, widthPx) {
  const entries = chart.lines.filter((line) => !isOfOneOfSeveralRuns(line)).length;
  if (entries <= 1) {
    return 0;
  }
  const rows = Math.ceil((entries * LEGEND_ENTRY_WIDTH_PX) / widthPx);
  return Math.min(TALLEST_LEGEND_PX, rows * LEGEND_ROW_HEIGHT_PX);
}

/** Return plotly's settings for an axis of this type: "linear", "log" or "category". */
function axisOf(title, type) {
  return {title: {text: escaped(title), standoff: 6}, type, gridcolor: "#eee", zeroline: false};
}

/** Draw the chart that an element of the page describes into that element. */
function drawChart(element) {
  const chart = JSON.parse(element.dataset.chart);
  const hasBars = chart.lines.some((line) => line.style === "bar");
  const legendHeight = legendHeightPx(chart, element.clientWidth);
  const layout = {
    margin: {l: 58, r: 8, t: 26, b: 44 + legendHeight},
    xaxis: axisOf(chart.x_title, hasBars ? "category" : "linear"),
    yaxis: {...axisOf(chart.y_title, chart.is_log ? "log" : "linear"), range: chart.y_range},
    barmode: "stack",
    hovermode: "closest",
    showlegend: legendHeight > 0,
    legend: {orientation: "h", y: -0.2, yanchor: "top", traceorder: "normal"},
    font: {family: "system-ui, sans-serif", size: 12},
  };
  element.style.height = `${CHART_HEIGHT_PX + legendHeight}px`;
  Plotly.newPlot(element, chart.lines.map(traceOf), layout, PLOTLY_OPTIONS);
}

const chartElements = [...document.querySelectorAll(".chart")];
const runCheckboxes = [...document.querySelectorAll(".runs input")]; // in the order of the runs

/** In each chart that has lines by run, show those of the checked runs and hide the others. */
function showCheckedRuns() {
  for (const element of chartElements) {
    const runIndices = element.data.map((trace) => trace.meta.runIndex);
    if (runIndices.some((index) => index !== null)) {
      const visible = runIndices.map((index) => runCheckboxes[index].checked);
      Plotly.restyle(element, {visible});
    }
  }
}

/** Check or uncheck every run, as the buttons "All" and "None" do. */
function checkAllRuns(isChecked) {
  for (const checkbox of runCheckboxes) {
    checkbox.checked = isChecked;
  }
  showCheckedRuns();
}

for (const element of chartElements) {
  drawChart(element);
}
for (const checkbox of runCheckboxes) {
  checkbox.addEventListener("change", showCheckedRuns);
}
for (const button of document.querySelectorAll(".runs button")) {
  button.addEventListener("click", () => checkAllRuns(button.value === "all"));
}
