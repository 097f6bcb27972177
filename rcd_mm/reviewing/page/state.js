// All that the page knows, and who is told when it changes.

export const NEGATIVE = "unknown";
/** In the place of a class's index. */
export const UNKNOWN = -1;
export const UNSURE = -2;
/** The server sends a photo's verdicts as one digit a level. The page works none out from a threshold. */
const NO_CLASS = { 0: UNKNOWN, 1: UNSURE };

export const state = {
  status: null,
  /** Why the page cannot follow `rcd review` at present. */
  fault: null,
  model: null,
  /** The place of the chosen level in `model.levels`. */
  level: 0,
  /** The new photos on show, and those that are held back so that nothing moves under the user's hands. */
  photos: [],
  waiting: [],
  unreadable: [],
  /** The audit's suspects and the answers for held-out photos; null until the training photos are matched. */
  training: null,
  /** The groups at one level, with the splits that this tab has made. Only server.js changes them. */
  groups: null,
  /** By a photo's id, the label that the user gave it. */
  decisions: new Map(),
  /** How many are saved, where copies of a photo count once, and the decided photos that are not among the new ones. */
  savedDecisions: 0,
  decidedOthers: [],
  unsaved: 0,
  route: { tab: "photos", part: "" },
  search: "",
  hideDone: false,
  /** What the grid shows, and its photos in order. */
  view: null,
  shown: [],
  selection: new Set(),
  cursor: null,
  isEnlarged: false,
};

const listeners = [];

/** Call `listener` whenever one of the space-separated topics changes. */
export function on(topics, listener) {
  listeners.push({ topics: topics.split(" "), listener });
}

export function changed(...topics) {
  for (const each of listeners) if (each.topics.some((topic) => topics.includes(topic))) each.listener();
}

export function takeDecisions({ labels, count, others }) {
  Object.assign(state, { decisions: new Map(labels), savedDecisions: count, decidedOthers: others });
}

export const chosenLevel = () => state.model.levels[state.level];
export const ownLevel = () => state.model.levels[state.model.own_level];
export const className = (index) => (index === UNKNOWN ? NEGATIVE : state.model.classes[index]);
/** "Negative" alone could be one of the user's classes. */
export const labelText = (label) => (label === NEGATIVE ? "Negative (no class)" : label);
export const isDone = (photo) => state.decisions.has(photo.id) || photo.learnt != null;

export function setLevel(place) {
  state.level = place;
  changed("data");
}

/** The index of the class that the model answers at this level, or UNKNOWN or UNSURE. */
export const answerOf = (photo, level = state.level) => NO_CLASS[photo.verdicts[level]] ?? photo.best[0];
