"use strict";
// Draws the figures that Python made, in the colours of the style sheet.

const root = document.documentElement;
const figures = JSON.parse(document.getElementById("figures").textContent);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const COLOUR_KEY = /colou?r/;
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: "reset",
  modeBarButtons: [["zoom2d", "pan2d", "zoomOut2d", "resetScale2d", "toImage"]],
};
const AXIS = {
  gridcolor: "--rule",
  linecolor: "--rule",
  zeroline: false,
  automargin: true,
  ticks: "outside",
  ticklen: 6,
  tickcolor: "--card",
  title: { standoff: 8, font: { size: 12 } },
};
const TEMPLATE = {
  layout: {
    paper_bgcolor: "--card",
    plot_bgcolor: "--card",
    font: { color: "--dim", size: 12, family: getComputedStyle(document.body).fontFamily },
    margin: { l: 8, r: 12, t: 28, b: 8 },
    xaxis: AXIS,
    yaxis: AXIS,
    hovermode: "closest",
    hoverlabel: { bgcolor: "--card", bordercolor: "--faint", font: { color: "--ink" }, align: "left" },
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal", itemclick: false, itemdoubleclick: false },
    modebar: { bgcolor: "--card", color: "--faint", activecolor: "--accent" },
  },
};

function withColours(value, style, key = "") {
  if (Array.isArray(value)) return value.map((item) => withColours(item, style, key));
  if (value && typeof value === "object") {
    return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, withColours(item, style, name)]));
  }
  return COLOUR_KEY.test(key) && typeof value === "string" && value.startsWith("--")
    ? style.getPropertyValue(value).trim()
    : value;
}

async function draw(figure) {
  const chart = figure.querySelector(".chart");
  if (figure.hidden || chart.dataset.theme === root.dataset.theme) return;
  chart.dataset.theme = root.dataset.theme;
  const spec = figures[figure.id];
  const { data, layout } = withColours({ ...spec, layout: { template: TEMPLATE, ...spec.layout } }, getComputedStyle(root));
  const canZoom = layout.xaxis && !layout.xaxis.fixedrange;
  await Plotly.newPlot(chart, data, layout, { ...CONFIG, displayModeBar: canZoom ? "hover" : false });
  chart.on("plotly_click", ({ points }) => follow(points[0].customdata));
}

// One at a time, so that the top of the page can be used while the rest is drawn.
async function drawAll() {
  delete root.dataset.drawn;
  for (const figure of document.querySelectorAll("figure")) {
    await draw(figure);
    await new Promise((resume) => setTimeout(resume));
  }
  root.dataset.drawn = "";
}

async function select(tab) {
  for (const each of tab.parentElement.children) {
    each.setAttribute("aria-pressed", each === tab);
    document.getElementById(each.getAttribute("aria-controls")).hidden = each !== tab;
  }
  const figure = document.getElementById(tab.getAttribute("aria-controls"));
  await draw(figure);
  if (!figure.hidden) Plotly.Plots.resize(figure.querySelector(".chart"));
}

// A point may carry the id of the figure that explains it.
function follow(id) {
  if (!Object.hasOwn(figures, id)) return;
  const tab = document.querySelector(`[aria-controls="${id}"]`);
  if (tab) select(tab);
  document.getElementById(id).closest("section").scrollIntoView({ behavior: "smooth" });
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  drawAll();
}

document.querySelectorAll(".tabs button").forEach((tab) => tab.addEventListener("click", () => select(tab)));
// In a notebook's frame, a link to "#name" would load the notebook itself.
document.querySelectorAll("nav a").forEach((link) =>
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  }),
);
document.getElementById("theme").addEventListener("click", () => setTheme(root.dataset.theme !== "dark"));
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
drawAll();
