// What each view puts into the grid.
//
// A view has `sections` of photos, `links` for the sidebar, an `empty` state, and `describe(photo)`. That gives a
// tile's `title`, `note` and `tone`, the label that confirming gives (`answer`), and the `choices` of the keys 1 to 3.
// A section that has `pieces` is one entry of the sidebar, and those sections in the grid.

import { byName, counted, groupedBy, isolated, levelText, percent } from "./dom.js";
import { currentGroups } from "./server.js";
import { NEGATIVE, UNKNOWN, UNSURE, answerOf, chosenLevel, className, labelText, on, ownLevel, state } from "./state.js";

const NEEDS_TRAINING = "A model keeps no pictures. Start the review again with the photos that it was fitted on:";
const TRAINING_COMMAND = "rcd review MODEL PHOTOS --train DATA";
const FINDINGS = new Map([
  ["stray", { title: "Outliers", note: "They resemble no class" }],
  ["wrong_label", { title: "Wrong labels", note: "They look like another class" }],
  ["near_duplicate", { title: "Near-duplicates", note: "Each repeats another photo" }],
]);

let ranked = null;
on("data", () => (ranked = null));

/** The new photos, first those nearest to another answer: by the score's margin, or by the class's confidence. */
function mostDoubtfulFirst() {
  if (ranked) return ranked;
  const { threshold } = chosenLevel();
  const certainty = (photo) => {
    const margin = threshold === null ? Infinity : Math.abs(photo.score - threshold) / state.model.score_spread;
    if (answerOf(photo) === UNKNOWN) return margin;
    return photo.confidence === null && threshold === null ? photo.score : Math.min(margin, 2 * (photo.confidence ?? 9) - 1);
  };
  const pairs = state.photos.map((photo) => [certainty(photo), photo]);
  return (ranked = pairs.sort((a, b) => a[0] - b[0]).map((pair) => pair[1]));
}

function describeAnswer(photo) {
  if (!photo.verdicts) {
    const [label, note] = [state.decisions.get(photo.id) ?? NEGATIVE, photo.is_training ? "a training photo" : "not among the new photos"];
    return { title: labelText(label), note, remark: note, tone: "known", answer: label, choices: [label] };
  }
  const answer = answerOf(photo);
  const choices = photo.best.map(className);
  if (answer === UNKNOWN) return { title: "Unknown", note: `near ${isolated(choices[0])}`, tone: "unknown", answer: NEGATIVE, choices };
  if (answer === UNSURE) return { title: "Unsure", note: `perhaps ${isolated(choices[0])}`, tone: "unsure", answer: choices[0], choices };
  const note = photo.confidence === null || choices.length === 1 ? `score ${photo.score.toFixed(2)}` : `${percent(photo.confidence)} sure`;
  return { title: choices[0], note, tone: "known", answer: choices[0], choices };
}

function whileReading() {
  if (state.status.error) return { sign: "warning", title: "The photos could not be read", text: state.status.error };
  return state.status.task && { title: state.status.task.text };
}

/** A view of all `sections` or the one that the route names. `extra` views are more entries of the sidebar. */
function listed(name, sections, rest, extra = []) {
  const all = { part: "", title: name, photos: sections.flatMap((each) => each.photos), sections };
  const links = [all, ...extra, ...sections];
  const chosen = links.find((link) => link.part === state.route.part) ?? all;
  const shown = (chosen.sections ?? [chosen]).flatMap((each) => each.pieces ?? [each]);
  return { ...rest, links, chosen, sections: shown, empty: chosen.empty ?? rest.empty };
}

function photosView() {
  const photos = mostDoubtfulFirst();
  const byAnswer = groupedBy(photos, (photo) => answerOf(photo));
  const section = (answer, part, title, tone, note) => ({ part, title, tone, note, photos: byAnswer.get(answer) ?? [], offers: "confirm" });
  const sections = [
    { ...section(UNKNOWN, "unknown", "Unknown", "unknown", "The nearest to being accepted come first"), offers: null },
    ...(byAnswer.has(UNSURE) ? [section(UNSURE, "unsure", "Unsure", "unsure", "Known, but the class is in doubt")] : []),
    ...state.model.classes
      .map((name, index) => section(index, `class-${index}`, name, "known"))
      .sort((a, b) => !a.photos.length - !b.photos.length || byName(a.title, b.title)),
  ];
  const extra = [{ part: "doubtful", title: "Most doubtful", note: "Every answer, the nearest to another first", photos }, decidedView(photos)];
  if (state.level !== state.model.own_level) {
    const note = `Answered otherwise at ${levelText(chosenLevel().level)} than at ${levelText(ownLevel().level)}`;
    extra.push({ part: "moved", title: "Moved by the level", note, photos: movedByLevel(photos) });
  }
  if (state.unreadable.length) extra.push(unreadableView());
  const nothing = state.photos.length
    ? { sign: "photo", title: "No photo has this answer" }
    : { sign: "warning", title: "No photo could be read", code: state.unreadable.join("\n") };
  return listed("By answer", sections, { describe: describeAnswer, empty: whileReading() || nothing, heading: "Answers" }, extra);
}

export const movedByLevel = (photos) => photos.filter((photo) => answerOf(photo) !== answerOf(photo, state.model.own_level));

function decidedView(newPhotos) {
  const photos = [...newPhotos, ...state.decidedOthers].filter((photo) => state.decisions.has(photo.id));
  const byLabel = groupedBy(photos, (photo) => state.decisions.get(photo.id));
  const sections = [...byLabel.keys()].sort().map((label) => {
    const isNew = label !== NEGATIVE && !state.model.classes.includes(label);
    return { title: labelText(label), note: isNew && "A new class", photos: byLabel.get(label) };
  });
  const text = "Select photos, and confirm them, relabel them, make a new class of them or mark them as negatives.";
  return { part: "decided", title: "Decided", photos, sections, showsDone: true, empty: { sign: "tag", title: "No decisions yet", text } };
}

function unreadableView() {
  const empty = { sign: "warning", title: `${counted(state.unreadable.length, "file")} could not be used`, code: state.unreadable.join("\n") };
  return { part: "unreadable", title: "Unreadable", photos: [], count: state.unreadable.length, empty };
}

function groupsView() {
  const answer = currentGroups();
  const byId = new Map(state.photos.map((photo) => [photo.id, photo]));
  const photosOf = (ids) => ids.map((id) => byId.get(id)).filter(Boolean);
  const sectionOf = (group, number, parent = null) => {
    const labels = new Set(group.ids.map((id) => state.decisions.get(id)));
    const [label] = labels;
    const title = `Group ${number}${labels.size === 1 && label ? `: ${isolated(labelText(label))}` : ""}`;
    const halves = group.halves?.map((half, at) => sectionOf(half, `${number}${"ab"[at]}`, group));
    const pieces = halves?.flatMap((half) => half.pieces ?? [half]);
    const warning = group.looks_mixed && "May hold two kinds";
    return { part: `${number}`, title, note: `Nearest to ${isolated(group.resembles)}`, warning, photos: photosOf(group.ids), cover: group.ids[0], offers: "name", group, parent, pieces };
  };
  const sections = (answer?.groups ?? []).map((group, index) => sectionOf(group, index + 1));
  if (answer?.alone?.length) {
    sections.push({ part: "alone", title: "In no group", note: "Too few others resemble them", photos: photosOf(answer.alone) });
  }
  let empty = { sign: "check", title: "No photo was rejected", text: "Rejected photos that resemble each other would be clustered here, for you to name." };
  if (state.status.task) empty = { title: "Waiting for the photos", text: "The groups are made once every photo has been read." };
  else if (!answer) empty = whileReading() || { title: "Clustering the rejected photos" };
  else if (answer.error) empty = { sign: "warning", title: "The photos could not be clustered", text: answer.error };
  return listed("All groups", sections, { describe: describeAnswer, empty, heading: "Largest and tightest first" });
}

/** Why photos of the training set cannot be shown, if they cannot. */
function withoutTraining(title) {
  if (!state.training) return whileReading() || { title: "Loading" };
  if (!state.model.train) return { sign: "photo", title, text: NEEDS_TRAINING, code: TRAINING_COMMAND };
  const text = `They are not among the photos in ${state.model.train}. Photos are matched by their contents, so an edited or resized copy is another photo.`;
  return { sign: "warning", title, text };
}

function describeSuspect({ kind, label, suggested, left_out: isLeftOut }) {
  const hint = kind === "near_duplicate" ? "repeats a photo" : isLeftOut ? "left out of the model" : "like no class";
  const note = suggested === null || suggested === NEGATIVE ? hint : `looks like ${isolated(suggested)}`;
  const choices = [...new Set([suggested ?? (kind === "stray" ? NEGATIVE : label), label])];
  return { title: labelText(label), note, tone: "suspect", answer: label, choices };
}

function suspectsView() {
  const suspects = state.training?.suspects ?? [];
  const byKind = groupedBy(suspects.filter((each) => each.id !== null), (each) => each.kind);
  const sections = [...FINDINGS].filter(([kind]) => byKind.has(kind)).map(([kind, words]) => ({ part: kind, ...words, photos: byKind.get(kind) }));
  let empty = withoutTraining(`The audit has ${counted(suspects.length, "suspect")}, but not their pictures`);
  if (state.training && !suspects.length) {
    empty = state.training.suspects
      ? { sign: "check", title: "No suspects", text: "The audit found no outlier, wrong label or near-duplicate among the training photos." }
      : { sign: "photo", title: "This model has no audit", text: "The audit is made by rcd fit, and kept in the model's folder as audit.csv." };
  }
  const missing = sections.length && suspects.filter((each) => each.id === null).length;
  return listed("All suspects", sections, { describe: describeSuspect, empty, heading: "Findings", missing });
}

function describeHeldOut(photo) {
  const [answer, label] = [answerOf(photo), className(photo.label)];
  const note = answer === UNKNOWN ? "rejected" : answer === UNSURE ? "unsure" : answer === photo.label ? "answered rightly" : `taken for ${isolated(className(answer))}`;
  return { title: label, note, tone: answer === photo.label ? "known" : "suspect", answer: label, choices: photo.best.map(className) };
}

export const answerText = (answer) => (answer === UNKNOWN ? "Unknown" : answer === UNSURE ? "Unsure" : className(answer));

/** One row of the confusion matrix. The route is "matrix-LABEL/ANSWER", or "matrix-LABEL" for the whole row. */
function matrixView() {
  const label = Number(state.route.tab.split("-")[1]);
  const rows = (state.training?.heldOut ?? []).filter((row) => row.label === label).sort((a, b) => a.score - b.score);
  const sections = [...groupedBy(rows, (row) => answerOf(row))]
    .sort((a, b) => (a[0] === label) - (b[0] === label) || b[1].length - a[1].length)
    .map(([answer, all]) => ({
      part: `${answer}`,
      title: answerText(answer),
      tone: answer === label ? "known" : answer === UNKNOWN ? "unknown" : "suspect",
      note: `Photos of ${isolated(className(label))} that got this answer`,
      photos: all.filter((row) => row.id !== null),
      count: all.length,
    }));
  const view = listed(className(label) ?? "", sections, { describe: describeHeldOut, heading: "Answered as", back: "#overview" });
  const missing = view.sections.reduce((sum, each) => sum + each.count - each.photos.length, 0);
  view.links[0].count = rows.length;
  const nothing = state.training && !missing && { sign: "photo", title: "No photo of this class was held out" };
  return { ...view, missing, empty: nothing || withoutTraining(`${counted(missing, "photo")} cannot be shown`) };
}

export function currentView() {
  const { tab } = state.route;
  if (tab.startsWith("matrix-")) return matrixView();
  return tab === "groups" ? groupsView() : tab === "suspects" ? suspectsView() : photosView();
}
