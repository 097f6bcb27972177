// All that the user can do, by name, and the keys for it. A button names its command in `data-do`.

import { decide, redo, undo } from "./decisions.js";
import { $, counted, el, groupedBy, showPanel, toast } from "./dom.js";
import { reveal, rowsInWindow } from "./grid.js";
import { toggleRegions } from "./inspector.js";
import { pickLabel } from "./picker.js";
import { goTo, indexOf, move, select, selectSection, selectedPhotos, setEnlarged } from "./selection.js";
import { joinGroup, splitGroup } from "./server.js";
import { NEGATIVE, isDone, state } from "./state.js";
import { goBack, showLastUpdate, updateModel } from "./update.js";

const TABS = ["photos", "groups", "suspects", "overview"];

/** Decide, and go on to the next photo that has no decision. */
function decideAndGoOn(photos, labelOf) {
  if (!photos.length) return;
  const [ids, last] = [new Set(photos.map((photo) => photo.id)), indexOf(photos.at(-1).id)];
  const later = state.shown.slice(last + 1).filter((photo) => !ids.has(photo.id));
  const next = later.find((photo) => !isDone(photo)) ?? later[0];
  decide(photos, labelOf);
  if (!next || indexOf(next.id) < 0) return state.isEnlarged && indexOf(state.cursor) >= 0 ? null : select([]);
  reveal(indexOf(next.id));
  goTo(indexOf(next.id));
}

function askForLabel(photos, isNew) {
  if (!photos.length) return;
  const votes = groupedBy(photos.flatMap((photo) => state.view.describe(photo).choices.slice(0, photos.length > 1 ? 1 : 3)), (label) => label);
  const suggested = [...votes.keys()].sort((a, b) => votes.get(b).length - votes.get(a).length).slice(0, 3);
  pickLabel({ count: photos.length, suggested, isNew }, (label) => decideAndGoOn(photos, () => label));
}

/** Give the model's answer to those photos that have no decision, so that no correction is overwritten. */
function confirm(photos) {
  const isAllDone = photos.length > 0 && photos.every(isDone);
  decideAndGoOn(photos, (photo) => (isDone(photo) ? (state.decisions.get(photo.id) ?? null) : state.view.describe(photo).answer));
  if (isAllDone) toast(`Left ${counted(photos.length, "photo")} as decided.`);
}

/** The buttons of a section's header. Only "Rename" changes photos that are decided already. */
export function sectionActions({ photos, offers, group, parent }) {
  const open = photos.filter((photo) => !isDone(photo));
  const isUntouched = open.length === photos.length;
  const button = (name, run, style = "") => el(`button${style}`, { onclick: () => ($("#grid").focus(), run()) }, name);
  const split = () => splitGroup(group).catch((error) => toast(`Not split: ${error.message}`, { isError: true }));
  return [
    button("Select", () => select(photos), ".quiet.select"),
    parent && button("Join", () => joinGroup(parent), ".quiet"),
    group?.ids.length > 1 && button("Split", split, group.looks_mixed ? "" : ".quiet"),
    offers === "confirm" && open.length > 0 && button(isUntouched ? "Confirm all" : "Confirm the rest", () => confirm(open)),
    offers === "name" && open.length > 0 && button(isUntouched ? "Name this group" : "Name the rest", () => askForLabel(open, true)),
    offers === "name" && !open.length && button("Rename", () => askForLabel(photos, true)),
  ];
}

function switchTheme() {
  const isDark = (document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  localStorage.theme = document.documentElement.dataset.theme = isDark ? "light" : "dark";
}

function switchTab(step) {
  const at = TABS.includes(state.route.tab) ? TABS.indexOf(state.route.tab) : TABS.length - 1;
  location.hash = TABS.at((at + step) % TABS.length);
}

export const commands = {
  confirm: () => confirm(selectedPhotos()),
  relabel: () => askForLabel(selectedPhotos(), false),
  create: () => askForLabel(selectedPhotos(), true),
  negative: () => decideAndGoOn(selectedPhotos(), () => NEGATIVE),
  withdraw: () => decide(selectedPhotos(), () => null),
  /** Give the selected photos the class that the inspector lists at this place. */
  choose(place) {
    const current = state.shown[indexOf(state.cursor)];
    const label = current && state.view.describe(current).choices[place];
    if (label) decideAndGoOn(selectedPhotos(), () => label);
  },
  previous: () => move({ photos: -1 }),
  next: () => move({ photos: 1 }),
  enlarge: () => setEnlarged(!state.isEnlarged),
  escape() {
    if (document.body.classList.contains("with-sidebar")) commands.sidebar();
    else if (state.isEnlarged) setEnlarged(false);
    else select([]);
  },
  sidebar: () => document.body.classList.toggle("with-sidebar"),
  regions: toggleRegions,
  undo,
  redo,
  theme: switchTheme,
  update: updateModel,
  lastUpdate: showLastUpdate,
  back: goBack,
  help: showHelp,
};

const HELP = {
  Select: [
    ["← ↑ → ↓", "Move. With Shift, extend; with Ctrl, keep the selection"],
    ["S", "Add or remove this photo (or Ctrl and a click)"],
    ["A", "Select this section (or drag a rectangle)"],
    ["Ctrl A", "Select the whole view"],
    ["Esc", "Select nothing"],
  ],
  Decide: [
    ["Enter", "Confirm the answer, where there is no decision yet. A confirmed unknown is a negative"],
    ["1 2 3", "Give one of the classes that the side panel lists"],
    ["L", "Relabel"],
    ["N", "Make a new class"],
    ["X", "Mark as a negative: a photo of no class, which the next model learns to reject"],
    ["Backspace", "Withdraw the decision"],
    ["Z", "Undo. With Shift, redo"],
  ],
  Look: [
    ["Space", "Enlarge the photo (or a double click)"],
    ["R", "Show the regions that counted"],
    ["/", "Find by file name"],
    ["[ ]", "The view before or after"],
  ],
};

function showHelp() {
  const row = ([keys, text]) => [el("dt", keys.split(" ").map((key) => el("kbd", key))), el("dd", text)];
  showPanel("help", "Keys", Object.entries(HELP).map(([title, rows]) => [el("h3", title), el("dl.keys", rows.map(row))]));
}

const MOVES = {
  ArrowLeft: () => ({ photos: -1 }),
  ArrowRight: () => ({ photos: 1 }),
  ArrowUp: () => ({ rows: -1 }),
  ArrowDown: () => ({ rows: 1 }),
  PageUp: () => ({ rows: -rowsInWindow() }),
  PageDown: () => ({ rows: rowsInWindow() }),
  Home: () => ({ photos: -Infinity }),
  End: () => ({ photos: Infinity }),
};
const KEYS = { "?": showHelp, "[": () => switchTab(-1), "]": () => switchTab(1) };
const GRID_KEYS = {
  enter: commands.confirm,
  l: commands.relabel,
  n: commands.create,
  x: commands.negative,
  backspace: commands.withdraw,
  delete: commands.withdraw,
  1: () => commands.choose(0),
  2: () => commands.choose(1),
  3: () => commands.choose(2),
  " ": commands.enlarge,
  escape: commands.escape,
  r: commands.regions,
  s: () => state.isEnlarged || goTo(indexOf(state.cursor), "toggle"),
  a: () => state.isEnlarged || selectSection(),
  "/": () => $("#search").focus(),
};

const SIGNS = { BracketLeft: "[", BracketRight: "]", Slash: "/" };

/** What the key types or, if that is not ASCII, what it would type in the US layout. */
function keyOf({ key, code }) {
  const inUsLayout = SIGNS[code] ?? code.match(/^(?:Key|Digit)(.)$/)?.[1] ?? key;
  return (/^[ -~]+$/.test(key) ? key : inUsLayout).toLowerCase();
}

function commandFor(event) {
  const [key, hasControl] = [keyOf(event), event.ctrlKey || event.metaKey];
  if (key === "z") return event.shiftKey ? redo : undo;
  if (key === "y" && hasControl) return redo;
  if (KEYS[key] && !event.metaKey) return KEYS[key];
  if (state.route.tab === "overview" || event.altKey) return null;
  if (MOVES[event.key]) {
    const how = state.isEnlarged ? "only" : event.shiftKey ? "range" : hasControl ? "keep" : "only";
    return event.target.type !== "range" && (() => ($("#grid").focus(), move(MOVES[event.key](), how)));
  }
  if (hasControl) return key === "a" && !state.isEnlarged && (() => select(state.shown, state.cursor ?? undefined));
  if ((key === "enter" || key === " ") && event.target.closest("button, a, input")) return null;
  // A key that is held down must not decide on photos that nobody has seen.
  return GRID_KEYS[key] && (event.repeat ? () => {} : GRID_KEYS[key]);
}

export function startCommands() {
  addEventListener("keydown", (event) => {
    if (!state.model || $("dialog[open]")) return;
    if (event.target.type === "search") return ["Escape", "Enter", "ArrowDown"].includes(event.key) && $("#grid").focus();
    const command = commandFor(event);
    if (!command) return;
    event.preventDefault();
    command();
  });
  // The first click of two has changed what lies under the pointer, or what a button there would decide on.
  const isStraySecondClick = (event) => event.detail > 1 && event.target.closest("#browse button:not(.icon), #toast, dialog");
  const beforeOthers = (event) => {
    // After a click, Enter and Space belong to the grid again.
    if (event.detail && event.target.closest("#browse :is(button, a, .switch), #top :is(button, a), #toast")) $("#grid").focus();
    if (isStraySecondClick(event)) event.stopPropagation();
  };
  addEventListener("click", beforeOthers, { capture: true });
  addEventListener("click", (event) => {
    if (event.target.matches("dialog")) event.target.close(); // Only its backdrop belongs to the dialog itself.
    if (event.target.id === "browse" || event.target.closest("#sidebar a")) document.body.classList.remove("with-sidebar");
    const button = event.target.closest("[data-do]");
    if (button && state.model) commands[button.dataset.do](Number(button.dataset.place));
  });
}
