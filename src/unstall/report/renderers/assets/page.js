"use strict";
// Draws the figures that Python made, in the colours of the style sheet, and sorts the tables.

const root = document.documentElement;
const figures = JSON.parse(document.getElementById("figures").textContent);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
// On a touch screen a drag scrolls the page, until a tool is picked from the toolbar.
const isTouch = matchMedia("(pointer: coarse)").matches;
const LEGEND_ROW_PX = 29;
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
    dragmode: isTouch ? false : "zoom",
    hoverlabel: { bgcolor: "--card", bordercolor: "--faint", font: { color: "--ink" }, align: "left" },
    legend: {
      orientation: "h",
      x: 0,
      y: 1.01,
      yanchor: "bottom",
      maxheight: 600,
      traceorder: "normal",
      itemclick: false,
      itemdoubleclick: false,
    },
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
  const isNew = !chart.dataset.theme;
  chart.dataset.theme = root.dataset.theme;
  const spec = figures[figure.id];
  // While `uirevision` stays the same, plotly keeps the reader's zoom.
  const whole = { ...spec, layout: { template: TEMPLATE, uirevision: 1, ...spec.layout } };
  const { data, layout } = withColours(whole, getComputedStyle(root));
  const canZoom = Boolean(layout.xaxis && !layout.xaxis.fixedrange);
  chart.classList.toggle("zooms", canZoom);
  await Plotly.react(chart, data, layout, { ...CONFIG, displayModeBar: canZoom && (isTouch || "hover") });
  if (isNew) {
    chart.on("plotly_click", ({ points }) => follow(points[0].customdata));
    chart.on("plotly_afterplot", () => fit(chart, spec.layout.height));
  }
  await fit(chart, spec.layout.height);
}

// Makes room for a legend of several rows, and lets the style sheet scale the chart for printing.
async function fit(chart, height) {
  const legendPx = Number(chart.querySelector(".legend .bg")?.getAttribute("height") ?? 0);
  const wanted = Math.round(height + Math.max(0, legendPx - LEGEND_ROW_PX));
  chart.style.minHeight = `${wanted}px`;
  if (chart.layout.height !== wanted) await Plotly.relayout(chart, { height: wanted });
  for (const svg of chart.querySelectorAll(".main-svg")) {
    const [across, down] = [svg.getAttribute("width"), svg.getAttribute("height")];
    svg.setAttribute("viewBox", `0 0 ${across} ${down}`);
    chart.style.setProperty("--shape", `${across} / ${down}`);
  }
}

// One at a time, so that the top of the page can be used while the rest is drawn.
async function drawAll() {
  delete root.dataset.drawn;
  for (const figure of document.querySelectorAll("figure")) {
    await draw(figure).catch(console.error); // the others are still drawn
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
  try {
    if (isDark === prefersDark.matches) delete localStorage.unstallTheme;
    else localStorage.unstallTheme = root.dataset.theme;
  } catch {
    // A notebook's frame has no storage.
  }
  drawAll();
}

// A column of figures goes from largest first, to smallest first, and back to the table's own order.
function makeSortable(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const labels = new Map([...body.querySelectorAll("[data-alone]")].map((cell) => [cell, cell.textContent]));
  for (const button of table.querySelectorAll("th button")) {
    const header = button.parentElement;
    const orders = header.classList.contains("figure") ? ["descending", "ascending"] : ["ascending", "descending"];
    button.addEventListener("click", () => {
      const order = orders[orders.indexOf(header.getAttribute("aria-sort")) + 1];
      for (const each of header.parentElement.children) each.removeAttribute("aria-sort");
      if (order) header.setAttribute("aria-sort", order);
      for (const [cell, text] of labels) cell.textContent = order ? cell.dataset.alone : text;
      const compare = (one, other) => compareCells(one.cells[header.cellIndex], other.cells[header.cellIndex], order);
      body.append(...(order ? [...rows].sort(compare) : rows));
    });
  }
}

// A cell with no value comes after those with one, in either order.
function compareCells(one, other, order) {
  const [first, second] = [one.dataset.value, other.dataset.value];
  if ((first === undefined) !== (second === undefined)) return first === undefined ? 1 : -1;
  const ascending = first === undefined ? one.textContent.localeCompare(other.textContent, "en", { numeric: true }) : first - second;
  return order === "ascending" ? ascending : -ascending;
}

document.querySelectorAll("table").forEach(makeSortable);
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
