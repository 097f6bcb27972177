// Selecting photos by click, by drag and by keys. The cursor is the one photo that the inspector shows.
// Only this file changes the selection, the cursor and whether its photo is enlarged.

import { $, clamp } from "./dom.js";
import { blockOf, indicesIn, reveal, verticalNeighbour } from "./grid.js";
import { changed, state } from "./state.js";

const LEAST_DRAG = 6;
const EDGE = 48;

const grid = $("#grid");
/** The id of the photo from which Shift extends the selection. */
let anchor = null;

export const indexOf = (id) => state.shown.findIndex((photo) => photo.id === id);
export const selectedPhotos = () => state.shown.filter((photo) => state.selection.has(photo.id));

function store(photos, cursor) {
  state.selection = new Set(photos.map((photo) => photo.id));
  state.cursor = cursor;
  state.isEnlarged &&= cursor !== null;
}

export function select(photos, cursor = photos[0]?.id ?? null) {
  store(photos, cursor);
  changed("selection");
}

export const forgetSelection = () => store([], null);

/** Nothing that is out of the view stays selected, or it would be decided unseen. */
export const deselectHidden = () => store(selectedPhotos(), indexOf(state.cursor) < 0 ? null : state.cursor);

export function setEnlarged(isEnlarged) {
  if (isEnlarged && state.cursor === null) move({});
  state.isEnlarged = isEnlarged && state.cursor !== null;
  // What is decided while one photo fills the window must be that photo alone.
  if (state.isEnlarged) goTo(indexOf(state.cursor));
  else changed("selection");
}

/** Put the cursor on a photo. "only" selects it alone, "range" all from the anchor, "toggle" it too, "keep" nothing. */
export function goTo(index, how = "only") {
  const photo = state.shown[index];
  if (!photo) return;
  const from = how === "range" && indexOf(anchor) >= 0 ? indexOf(anchor) : index;
  anchor = state.shown[from].id;
  if (how === "toggle" && !state.selection.delete(photo.id)) state.selection.add(photo.id);
  const range = state.shown.slice(Math.min(from, index), Math.max(from, index) + 1);
  select(how === "toggle" || how === "keep" ? selectedPhotos() : range, photo.id);
}

/** Move the cursor by photos and rows. Without a cursor, it starts on the first photo in the window. */
export function move({ photos = 0, rows = 0 }, how) {
  if (!state.shown.length) return;
  let index = indexOf(state.cursor);
  if (index < 0 && Number.isFinite(photos)) index = indicesIn(0, grid.scrollTop + 2 * EDGE, Infinity, grid.scrollTop + grid.clientHeight)[0] ?? 0;
  else {
    index = clamp(index + photos, 0, state.shown.length - 1);
    for (let row = 0; row < Math.abs(rows); row++) index = verticalNeighbour(index, Math.sign(rows));
  }
  reveal(index);
  goTo(index, how);
}

export function selectSection() {
  const block = blockOf(Math.max(indexOf(state.cursor), 0));
  if (block) select(block.section.photos, state.cursor ?? undefined);
}

export function startSelection(enlarge) {
  let wasDragged = false;
  grid.addEventListener("click", (event) => {
    const tile = event.target.closest(".tile");
    if (wasDragged || event.target.closest("header")) return;
    if (!tile) return select([]);
    const toggles = event.ctrlKey || event.metaKey || event.target.closest(".tick");
    goTo(tile.index, event.shiftKey ? "range" : toggles ? "toggle" : "only");
  });
  grid.addEventListener("dblclick", (event) => event.target.closest(".tile") && !event.target.closest(".tick") && enlarge());
  grid.addEventListener("pointerdown", (event) => {
    wasDragged = false;
    const isOnSheet = event.target !== grid && !event.target.closest("header");
    if (event.button === 0 && event.pointerType === "mouse" && isOnSheet) dragBand(event, () => (wasDragged = true));
  });
}

/** Select what a dragged rectangle touches. At the window's edge, the grid scrolls on. */
function dragBand(press, onDrag) {
  const [band, listening] = [$("#band"), new AbortController()];
  const onSheet = ({ clientX, clientY }) => {
    const box = $("#sheet").getBoundingClientRect();
    return [clamp(clientX - box.left, 0, box.width), clamp(clientY - box.top, 0, box.height)];
  };
  const [startX, startY] = onSheet(press);
  const kept = press.ctrlKey || press.metaKey || press.shiftKey ? selectedPhotos() : [];
  let pointer = press;

  function stretch() {
    const [x, y] = onSheet(pointer);
    if (band.hidden && Math.hypot(x - startX, y - startY) < LEAST_DRAG) return;
    const [left, top, right, bottom] = [Math.min(x, startX), Math.min(y, startY), Math.max(x, startX), Math.max(y, startY)];
    band.hidden = false;
    band.style.cssText = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
    onDrag();
    select([...kept, ...indicesIn(left, top, right, bottom).map((index) => state.shown[index])]);
    anchor = state.cursor;
  }

  const scrolling = setInterval(() => {
    const box = grid.getBoundingClientRect();
    const beyond = pointer.clientY - clamp(pointer.clientY, box.top + EDGE, box.bottom - EDGE);
    if (!beyond || band.hidden) return;
    grid.scrollTop += beyond / 2;
    stretch();
  }, 16);

  function finish() {
    listening.abort();
    clearInterval(scrolling);
    band.hidden = true;
  }

  addEventListener("pointermove", (event) => stretch((pointer = event)), { signal: listening.signal });
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, finish, { signal: listening.signal });
}
