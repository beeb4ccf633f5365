// The cohort's list, and one slide on a Leaflet map. The address after # says which, and where.
// Users' text only ever reaches the page as text nodes, through `make` and `textContent`.
"use strict";

const MOST_ROWS = 500, OPACITY = 0.75, LONGEST_BAR = 160;
const $ = selector => document.querySelector(selector);
const byText = new Intl.Collator("en", {numeric: true}).compare;
let cohort, idColumn, listed, map, sorting = {column: null, sign: 1};

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

async function load(path) {
  const response = await fetch(path).catch(() => { throw new Error("The viewer has stopped. Run `lobule view` again."); });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const note = text => make("p", {className: "note"}, text);
const linkTo = row => "#" + new URLSearchParams({slide: row[idColumn]});
const colourOf = ([red, green, blue, alpha = 255]) => `rgb(${red} ${green} ${blue} / ${alpha / 255})`;

// Long fractions are shortened, but never in the ids, which come first.
function shown(cell, column) {
  return column > idColumn && /^-?\d+\.\d{2,}(e-\d+)?$/.test(cell)
    ? String(Math.abs(cell) < 1000 ? +(+cell).toPrecision(4) : Math.round(cell)) : cell;
}

function listCohort() {
  const wanted = $("#search").value.toLowerCase(), {column, sign} = sorting;
  listed = cohort.rows.filter(row => row.some(cell => cell.toLowerCase().includes(wanted)));
  if (column !== null) {
    const compare = listed.every(row => !isNaN(row[column])) ? (a, b) => a - b : byText;
    // Blank cells go last either way.
    listed.sort((a, b) => !a[column] - !b[column] || sign * compare(a[column], b[column]));
  }
  $("thead").replaceChildren(make("tr", {}, ...cohort.columns.map((name, place) => {
    const onclick = () => {
      sorting = {column: place, sign: place === column ? -sign : 1};
      listCohort();
    };
    const ariaSort = place !== column ? "none" : sign > 0 ? "ascending" : "descending";
    return make("th", {ariaSort}, make("button", {onclick}, name));
  })));
  $("tbody").replaceChildren(...listed.slice(0, MOST_ROWS).map(row => make("tr", {}, ...row.map(
    (cell, place) => make("td", {}, place === idColumn ? make("a", {href: linkTo(row)}, cell) : shown(cell, place))))));
  $("#count").textContent = `${listed.length.toLocaleString("en")} of ${cohort.rows.length.toLocaleString("en")} slides`
    + (listed.length > MOST_ROWS ? `. The first ${MOST_ROWS} are listed: sort or filter to find others.` : "");
}

function drawScale(mpp, zoom) {
  const perPixel = (mpp ?? 1) / 2 ** zoom, most = LONGEST_BAR * perPixel, power = 10 ** Math.floor(Math.log10(most));
  const length = [5, 2, 1].find(step => step * power <= most) * power;
  $("#scale").textContent = !mpp ? `${length} px` : length < 1000 ? `${length} µm` : `${length / 1000} mm`;
  $("#scale").style.width = `${length / perPixel}px`;
}

// A layer's switch, opacity and legend. `place` has the link's choices, which `remember` writes back.
function layerControls(layer, path, tiles, place, remember) {
  const opacity = make("input", {type: "range", min: 0, max: 1, step: 0.05, ariaLabel: "Opacity"});
  opacity.value = place.get(`opacity:${layer.name}`) ?? OPACITY;
  const on = make("input", {type: "checkbox", checked: place.getAll("layer").includes(layer.name)});
  const legend = make("div", {}, opacity), hidden = place.getAll(`hide:${layer.name}`);
  const switches = (layer.classes ?? []).map(each => {
    const box = make("input", {type: "checkbox", checked: !hidden.includes(each.name)});
    const swatch = make("span", {className: "swatch"});
    swatch.style.background = colourOf(each.colour);
    const count = make("span", {className: "number"}, each.count?.toLocaleString("en") ?? "");
    legend.append(make("label", {}, box, swatch, each.name, count));
    return box;
  });
  if (layer.ramp) {
    const ramp = make("div", {className: "ramp"}), [low, high] = layer.ends;
    ramp.style.background = `linear-gradient(to right, ${layer.ramp.map(colourOf)})`;
    legend.append(ramp, make("label", {}, low, make("span", {className: "number"}, high)));
  }
  if (layer.note) legend.append(note(layer.note));

  function apply(event) {
    const off = [...switches.keys()].filter(index => !switches[index].checked);
    tiles.setUrl(`${path}/{z}/{x}/{y}?${off.map(index => `hide=${index}`).join("&")}`).setOpacity(+opacity.value);
    on.checked ? tiles.addTo(map) : tiles.remove();
    legend.hidden = !on.checked;
    place.delete("layer", layer.name);
    place.delete(`hide:${layer.name}`);
    if (on.checked) place.append("layer", layer.name);
    for (const index of off) place.append(`hide:${layer.name}`, layer.classes[index].name);
    if (event?.target === opacity) place.set(`opacity:${layer.name}`, opacity.value);
    if (event?.type === "change") remember();
  }
  apply();
  return make("section", {oninput: apply, onchange: apply}, make("label", {}, on, layer.name), legend);
}

async function showSlide(place, own) {
  const number = cohort.rows.findIndex(row => row[idColumn] === place.get("slide")), row = cohort.rows[number];
  $("#slide h1").textContent = place.get("slide");
  for (const part of ["#notes", "#layers", "dl", "#scale"]) $(part).replaceChildren();
  if (!row) throw new Error("This cohort has no such slide.");
  $("dl").append(...row.flatMap(
    (cell, at) => cell && at !== idColumn ? [make("dt", {}, cohort.columns[at]), make("dd", {}, shown(cell, at))] : []));
  for (const [link, step] of [[$("#previous"), -1], [$("#next"), 1]]) {
    const other = listed[listed.indexOf(row) + step];
    other ? link.href = linkTo(other) : link.removeAttribute("href");
  }

  // Leaflet's latitude is y and its longitude x, in level-0 pixels from the corner of the slide's extent.
  const slide = await load(`slides/${number}`), [minZoom, maxZoom] = slide.zooms;
  if (own !== map) return;
  const bounds = L.latLngBounds([0, 0], [slide.height, slide.width]);
  const tiling = {tileSize: slide.tile, bounds, minZoom, maxZoom, zoomOffset: -minZoom};
  const [x, y, zoom] = ["x", "y", "zoom"].map(key => parseFloat(place.get(key)));
  Object.assign(map.options, {minZoom, maxZoom});
  Number.isFinite(x + y) ? map.setView([y - slide.y, x - slide.x], zoom || 0) : map.fitBounds(bounds);

  function remember() {
    const {lat, lng} = map.getCenter();
    place.set("x", Math.round(lng + slide.x));
    place.set("y", Math.round(lat + slide.y));
    place.set("zoom", map.getZoom());
    history.replaceState(null, "", `#${place}`);
    drawScale(slide.mpp, map.getZoom());
  }
  drawScale(slide.mpp, map.getZoom());
  map.on("moveend", remember);
  const pixels = L.tileLayer(`slides/${number}/pixels/{z}/{x}/{y}`, {...tiling, maxNativeZoom: 0}).addTo(map);
  pixels.once("tileerror", event => load(event.tile.src).catch(error => $("#notes").append(note(error.message))));

  // Reading a million shapes would hold up the first picture.
  $("#layers").append("Reading the layers…");
  await new Promise(done => pixels.once("load", done));
  const {layers, notes} = await load(`slides/${number}/layers`).catch(error => ({layers: [], notes: [error.message]}));
  if (own !== map) return;
  if (!place.has("layer")) {
    const first = ["Errors", "Predictions", "Attention", "Truth"].find(name => layers.some(each => each.name === name));
    // The blank one stays when all layers are switched off, so that such a link doesn't ask for the default.
    for (const name of ["", first ?? ""]) place.append("layer", name);
  }
  $("#notes").append(...notes.map(note));
  $("#layers").replaceChildren(...layers.map((layer, index) => layerControls(
    layer, `slides/${number}/layers/${index}`, L.tileLayer("", {...tiling, zIndex: index + 2}), place, remember)).reverse());
}

function follow() {
  const place = new URLSearchParams(location.hash.slice(1));
  map?.off("moveend").remove();
  map = null;
  $("#cohort").hidden = place.has("slide");
  $("#slide").hidden = !place.has("slide");
  if (!place.has("slide")) return;
  const crs = {...L.CRS.Simple, transformation: new L.Transformation(1, 0, 1, 0)};
  map = L.map("map", {crs, attributionControl: false});
  showSlide(place, map).catch(error => $("#notes").append(note(error.message)));
}

load("cohort").then(loaded => {
  cohort = loaded;
  idColumn = cohort.columns.indexOf("slide_id");
  document.title = $("#cohort h1").textContent = cohort.title;
  $("#note").textContent = cohort.note;
  $("#search").oninput = listCohort;
  listCohort();
  if (cohort.rows.length === 1 && !location.hash) history.replaceState(null, "", linkTo(cohort.rows[0]));
  addEventListener("hashchange", follow);
  follow();
});
