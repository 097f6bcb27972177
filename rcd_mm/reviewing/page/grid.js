// The virtualised grid: only the tiles in and near the window exist, so any number of photos scrolls alike.

import { $, clamp, counted, el, fill, icon, isolated, named } from "./dom.js";
import { pictureOf } from "./server.js";
import { NEGATIVE, className, isDone, labelText, state } from "./state.js";

const GAP = 10;
const MARGIN = 16;
const CAPTION = 42;
const HEADER = 52;
const SECTION_GAP = 8;
const ROOM_FOR_ACTIONS = 96;
const OVERSCAN = 300;
/** While the grid flies past faster than this many pixels a frame, thumbnails wait. */
const FLING = 600;
const REST_MS = 80;

const grid = $("#grid");
const sheet = $("#sheet");
/** The sections with their places: `top`, `height`, and the index of the `first` photo in `state.shown`. */
let blocks = [];
let [columns, width, height] = [1, 0, 0];
const tiles = new Map();
const headers = new Map();
let headerActions = () => [];
let [lastTop, restTimer] = [0, null];

export const columnCount = () => columns;
export const rowsInWindow = () => Math.max(1, Math.floor(grid.clientHeight / (height + GAP)));
export const blockOf = (index) => blocks.findLast((block) => block.first <= index);

export function startGrid(actionsOf) {
  headerActions = actionsOf;
  grid.addEventListener("scroll", () => draw(), { passive: true });
  new ResizeObserver(resize).observe(grid);
  $("#tile-size").addEventListener("input", resize);
}

export function showSections(sections) {
  let first = 0;
  blocks = sections.map((section) => ({ section, first: (first += section.photos.length) - section.photos.length }));
  layOut();
  draw(true);
}

/** Lay out again, keeping the photo at the top of the window there. */
function resize() {
  const [topmost] = grid.scrollTop ? indicesIn(0, grid.scrollTop + HEADER, Infinity, grid.scrollTop + HEADER + height) : [];
  const offset = topmost === undefined ? 0 : placeOf(topmost).y - grid.scrollTop;
  layOut();
  if (topmost !== undefined) grid.scrollTop = placeOf(topmost).y - offset;
  draw(true);
}

function layOut() {
  const room = Math.max(grid.clientWidth - 2 * MARGIN, 100) + GAP;
  columns = Math.max(1, Math.round(room / ($("#tile-size").valueAsNumber + GAP)));
  width = room / columns - GAP;
  height = Math.round(width + CAPTION);
  let top = 0;
  for (const block of blocks) {
    block.top = top;
    block.height = HEADER + Math.ceil(block.section.photos.length / columns) * (height + GAP) + SECTION_GAP;
    top += block.height;
  }
  sheet.style.cssText = `height: ${top + ROOM_FOR_ACTIONS}px; --width: ${width}px; --height: ${height}px`;
}

function placeOf(index) {
  const block = blockOf(index);
  const at = index - block.first;
  return { x: MARGIN + (at % columns) * (width + GAP), y: block.top + HEADER + Math.floor(at / columns) * (height + GAP) };
}

const blocksIn = (top, bottom) => blocks.filter((block) => block.top < bottom && block.top + block.height > top);

/** The indices of the photos whose tiles touch this rectangle of the sheet. */
export function indicesIn(left, top, right, bottom) {
  const indices = [];
  const firstColumn = Math.max(0, Math.floor((left - MARGIN + GAP) / (width + GAP)));
  const lastColumn = Math.min(columns - 1, Math.floor((right - MARGIN) / (width + GAP)));
  for (const { section, first, top: start } of blocksIn(top, bottom)) {
    const count = section.photos.length;
    const lastRow = Math.floor((bottom - start - HEADER) / (height + GAP));
    for (let row = Math.max(0, Math.floor((top - start - HEADER + GAP) / (height + GAP))); row <= lastRow && row * columns < count; row++) {
      for (let at = row * columns + firstColumn; at <= row * columns + lastColumn && at < count; at++) indices.push(first + at);
    }
  }
  return indices;
}

/** The index of the photo one row below (1) or above (-1), which may lie in another section. */
export function verticalNeighbour(index, step) {
  const block = blockOf(index);
  const at = index - block.first;
  const lastRow = (each) => Math.floor((each.section.photos.length - 1) / columns);
  let [target, row] = [block, Math.floor(at / columns) + step];
  if (row < 0 || row > lastRow(block)) {
    target = blocks[blocks.indexOf(block) + step];
    if (!target) return index;
    row = step > 0 ? 0 : lastRow(target);
  }
  return target.first + Math.min(row * columns + (at % columns), target.section.photos.length - 1);
}

export function reveal(index) {
  const { y } = placeOf(index);
  grid.scrollTop = clamp(grid.scrollTop, y + height + ROOM_FOR_ACTIONS - grid.clientHeight, y - HEADER);
}

/** Make the tiles near the window, and drop the others. With `afresh`, those that stay are repainted too. */
export function draw(afresh = false) {
  const [top, bottom] = [grid.scrollTop - OVERSCAN, grid.scrollTop + grid.clientHeight + OVERSCAN];
  const isFlying = Math.abs(grid.scrollTop - lastTop) > FLING;
  lastTop = grid.scrollTop;
  const wanted = new Map(indicesIn(0, top, Infinity, bottom).map((index) => [state.shown[index].id, index]));
  for (const [id, tile] of tiles) {
    if (wanted.has(id)) continue;
    tile.image.removeAttribute("src"); // This cancels its request.
    tile.remove();
    tiles.delete(id);
  }
  for (const [id, index] of wanted) {
    const isNew = !tiles.has(id);
    if (isNew) tiles.set(id, sheet.appendChild(newTile(id)));
    if (isNew || afresh) paint(tiles.get(id), index);
  }
  drawHeaders(blocksIn(top, bottom), afresh);
  clearTimeout(restTimer);
  if (isFlying) restTimer = setTimeout(loadThumbnails, REST_MS);
  else loadThumbnails();
}

function loadThumbnails() {
  for (const [id, { image }] of tiles) if (!image.hasAttribute("src")) image.src = pictureOf(id);
}

function newTile(id) {
  const onload = () => tile.classList.add("loaded");
  const onerror = () => image.after(el(".broken", icon("warning"), "Cannot be read"));
  const image = el("img", { alt: "", draggable: "false", decoding: "async", onload, onerror });
  const caption = el(".caption");
  const tile = el(".tile", { id: `photo-${id}`, role: "option" }, el(".picture", image, el(".tick", icon("check"))), caption);
  return Object.assign(tile, { image, caption });
}

function paint(tile, index) {
  const photo = state.shown[index];
  const { x, y } = placeOf(index);
  const [title, note, tone] = captionOf(photo);
  tile.index = index;
  tile.title = photo.name;
  tile.style.translate = `${x}px ${y}px`;
  tile.dataset.tone = tone;
  tile.setAttribute("aria-selected", state.selection.has(photo.id));
  tile.classList.toggle("cursor", state.cursor === photo.id);
  tile.classList.toggle("done", isDone(photo));
  const words = JSON.stringify([title, note, tone]);
  if (tile.words === words) return;
  tile.words = words;
  const sign = { confirmed: "check", relabelled: "tag", negative: "negative" }[tone];
  fill(tile.caption, el("b", sign ? icon(sign) : el("i.dot"), named(title)), el("small", note));
}

function captionOf(photo) {
  const { title, note, tone, answer, remark } = state.view.describe(photo);
  const label = state.decisions.get(photo.id) ?? (photo.learnt == null ? null : className(photo.learnt));
  if (label === null) return [title, note, tone];
  const kind = label === NEGATIVE ? "negative" : label === answer ? "confirmed" : "relabelled";
  const isLearnt = photo.learnt != null && className(photo.learnt) === label;
  return [labelText(label), remark ?? (isLearnt ? "learnt" : label === answer ? "confirmed" : `was ${isolated(title)}`), kind];
}

function drawHeaders(wanted, afresh) {
  for (const [first, header] of headers) {
    if (wanted.some((block) => block.first === first)) continue;
    header.remove();
    headers.delete(first);
  }
  for (const block of wanted) {
    const isNew = !headers.has(block.first);
    if (isNew) headers.set(block.first, sheet.appendChild(el(".block")));
    if (isNew || afresh) paintHeader(headers.get(block.first), block);
  }
}

function paintHeader(box, { section, top, height: blockHeight }) {
  const done = section.photos.filter(isDone).length;
  box.style.cssText = `top: ${top}px; height: ${blockHeight}px`;
  // A button that is replaced between press and release would lose its click.
  const words = JSON.stringify([section.title, section.note, section.photos.length, done]);
  if (box.section === section && box.words === words) return;
  Object.assign(box, { section, words });
  const count = counted(section.photos.length, "photo") + (done ? `, ${done} decided` : "");
  const about = el(".about", el("h2", named(section.title)), el("span", count), section.warning && el("b", icon("warning"), section.warning), el("small", section.note || ""));
  fill(box, el("header", { "data-tone": section.tone }, about, headerActions(section)));
}
