// Making and undoing decisions. Each shows at once, is saved in turn, and is taken back if saving fails.

import { counted, isolated, toast } from "./dom.js";
import { forgetDecisions, save } from "./server.js";
import { NEGATIVE, changed, state, takeDecisions } from "./state.js";

/** Lists of steps. A step's `changes` are what the server did, each as {photo, label, was}. */
export const history = { done: [], undone: [] };
let queue = Promise.resolve();

/** Resolves when every decision so far has been saved or has failed. */
export const settled = () => queue;

/** Give each photo the label that `labelOf` names for it. Null withdraws its decision. */
export function decide(photos, labelOf) {
  const changes = photos
    .map((photo) => ({ photo: photo.id, label: labelOf(photo), was: state.decisions.get(photo.id) ?? null }))
    .filter(({ label, was }) => label !== was);
  if (!changes.length) return;
  const step = { changes };
  history.done.push(step);
  history.undone = [];
  send(step, () => changes.map(({ photo, label }) => ({ photo, label })), () =>
    toast(summary(changes), { action: { name: "Undo", run: undo } }),
  );
}

export const undo = () => reverse(history.done, history.undone, "Undid");
export const redo = () => reverse(history.undone, history.done, "Redid");

function reverse(from, to, verb) {
  const step = from.pop();
  if (!step) return;
  const inverse = { changes: [] };
  to.push(inverse);
  // `only_if` spares a photo that has been decided again since, in another tab.
  const changes = () => step.changes.map(({ photo, label, was }) => ({ photo, label: was, only_if: [label] }));
  send(inverse, changes, () => {
    const spared = step.changes.length - inverse.changes.length;
    const remark = spared > 0 ? ` Left ${counted(spared, "photo")} as decided elsewhere since.` : "";
    toast(`${verb} ${counted(inverse.changes.length, "decision")}.${remark}`);
  }, () => from.push(step));
}

/** `changes` is called again when its turn comes, since the step that it undoes may not have been saved before. */
function send(step, changes, onSaved, onFailed = () => {}) {
  const before = changes().map(({ photo }) => ({ photo, label: state.decisions.get(photo) ?? null }));
  state.unsaved += 1;
  show(changes());
  queue = queue.then(async () => {
    const answer = await save(changes()).catch((error) => ({ error }));
    state.unsaved -= 1;
    step.changes = answer.changes ?? [];
    if (answer.error) {
      for (const name of ["done", "undone"]) if (history[name].includes(step)) history[name].splice(history[name].indexOf(step), 1);
      onFailed();
      show(before);
      forgetDecisions();
      return toast(`Not saved: ${answer.error.message}`, { isError: true });
    }
    if (!state.unsaved) takeDecisions(answer);
    changed("decisions");
    onSaved();
  });
}

function show(changes) {
  for (const { photo, label } of changes) {
    if (label === null) state.decisions.delete(photo);
    else state.decisions.set(photo, label);
  }
  changed("decisions");
}

function summary(changes) {
  const labels = new Set(changes.map(({ label }) => label));
  const [label] = labels;
  const photos = counted(changes.length, "photo");
  if (labels.size > 1) {
    const negatives = changes.filter((change) => change.label === NEGATIVE).length;
    return `Confirmed ${photos}${negatives ? `, ${negatives} of them as negative` : ""}.`;
  }
  if (label === null) return `Withdrew the decision on ${photos}.`;
  return label === NEGATIVE ? `Marked ${photos} as negative.` : `Labelled ${photos} as ${isolated(label)}.`;
}

addEventListener("beforeunload", (event) => state.unsaved && event.preventDefault());
