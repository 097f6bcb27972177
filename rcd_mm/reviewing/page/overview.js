// The overview: the model's figures, the slider for the level, each class and the confusion matrix. All of it follows the slider.

import { $, byName, clamp, counted, el, emptyState, fill, groupedBy, icon, isolated, levelText, meter, named, number, percent } from "./dom.js";
import { UNKNOWN, UNSURE, answerOf, chosenLevel, className, on, ownLevel, setLevel, state } from "./state.js";
import { answerText, movedByLevel } from "./views.js";

const BINS = 60;
/** This share at either end joins the outermost bars, so that one far score does not squeeze the rest. */
const TAIL = 0.002;
const MOST_CLASSES = 60;
const LISTED_PAIRS = 6;

const page = $("#overview");
const parts = { verdict: el("header"), level: el("div"), effect: el(".effect"), classes: el("section.card"), matrix: el("section.card") };
// It outlives every drawing, since a slider that is replaced would drop out of the user's hand.
const slider = el("input", { id: "level", type: "range", min: 0, "aria-label": "The share of known photos to accept", oninput: () => setLevel(slider.valueAsNumber) });
const ends = el(".ends", el("span", "Accepts more"), el("span", "Rejects more"));
let order = { column: "accuracy", sign: 1 };

export const figure = (value, name, note) => el(".figure", el("small", name), el("b", value), note && el("span", note));

export const rejection = ({ rejection_low: low, rejection_high: high }) => (low == null ? percent(null) : `${Math.round(100 * low)}–${Math.round(100 * high)}%`);

function drawVerdict() {
  const { assessment: { accuracy, accuracy_low: low, accuracy_high: high, photos, unknown_photos: unknowns }, name, classes, headline, update } = state.model;
  const level = chosenLevel();
  // The verdict takes the labels as true, so it cannot vouch for a class that may be two.
  const mixed = update?.mixed_classes ?? [];
  const verdict = level.verdict === "good" && mixed.length ? "in doubt" : level.verdict;
  fill(
    parts.verdict,
    el("h1", named(name), el("span.chip", { "data-verdict": verdict }, verdict), update && el("button", { "data-do": "lastUpdate" }, "Before and after")),
    el("p.note", `${counted(classes.length, "class", "classes")}. `, photos ? `Its figures come from ${counted(photos, "photo")} of those classes, each answered as if the model had not seen it.` : headline),
    mixed.length > 0 && el("p.remark", icon("warning"), el("span", `May hold two kinds: ${mixed.map(isolated).join(", ")}. That is only a hint, since two views of one kind can lie as far apart, and the figures cannot tell. `, el("a", { href: "#groups" }, "See the photos in Groups"), ".")),
    el(".figures",
      figure(percent(accuracy), "Right class", accuracy !== null && `95% interval ${percent(low)} to ${percent(high)}`),
      figure(percent(level.answered ?? level.accepted), level.answered == null ? "Known photos accepted" : "Known photos answered"),
      figure(percent(level.wrong_among_accepted), "Wrong among those", "not counting unknown photos"),
      figure(rejection(level), "Unknown photos rejected", level.rejection_low == null ? "not measured" : unknowns ? `from ${counted(unknowns, "photo")} of no class` : "an estimate, lowest for photos like your classes"),
    ),
  );
}

/** The scores of known photos above an axis and those of the new photos below it, cut by the threshold. */
function histogram() {
  const [known, fresh] = [state.model.known_scores, state.photos.map((photo) => photo.score)];
  const all = Float64Array.from([...known, ...fresh]).sort();
  const thresholds = state.model.levels.map((level) => level.threshold);
  const low = Math.min(all[Math.floor(TAIL * all.length)] ?? Infinity, ...thresholds);
  const span = Math.max(all.at(-1 - Math.floor(TAIL * all.length)) ?? -Infinity, ...thresholds) - low || 1;
  const cut = (chosenLevel().threshold - low) / span;

  function bars(side, scores, name) {
    const counts = new Array(BINS).fill(0);
    for (const score of scores) counts[clamp(Math.floor((BINS * (score - low)) / span), 0, BINS - 1)] += 1;
    const most = Math.max(...counts);
    const bar = (count, bin) =>
      el("i", { style: { height: count ? `max(2px, ${(100 * count) / most}%)` : "0", "--cut": `${100 * clamp(cut * BINS - bin, 0, 1)}%` } });
    return el(`.bars.${side}`, counts.map(bar), el("small", name));
  }

  const line = el(cut < 0.2 ? ".cut.at-left" : ".cut", { style: { left: `${100 * cut}%` } }, el("small", `threshold ${chosenLevel().threshold.toPrecision(3)}`));
  const name = "The scores of known photos and of the new photos. Those left of the threshold are rejected.";
  return el(".histogram", { role: "img", "aria-label": name }, bars("above", known, "Known photos, by score"), bars("below", fresh, "New photos"), line);
}

function drawLevel() {
  const { levels, own_level: own } = state.model;
  const { level } = chosenLevel();
  slider.hidden = ends.hidden = levels.length < 2;
  Object.assign(slider, { max: levels.length - 1, value: state.level, ariaValueText: levelText(level) });
  if (level === null) {
    fill(parts.effect);
    return fill(parts.level, el("h2", "Level"), el("p.note", "This model has no threshold, so it accepts everything. Run rcd calibrate."));
  }
  const back = state.level !== own && el("button.quiet", { onclick: () => setLevel(own) }, `Back to the model's ${levelText(ownLevel().level)}`);
  fill(parts.level, el(".heading", el("h2", `Level: accept ${levelText(level)} of known photos`), back), histogram());
  const answers = groupedBy(state.photos, (photo) => Math.min(answerOf(photo), 0));
  const count = (answer) => answers.get(answer)?.length ?? 0;
  const link = (href, tone, value, text) => el("a", { href, "data-tone": tone }, tone && el("i.dot"), el("b", number(value)), text);
  fill(
    parts.effect,
    el("span", "New photos:"),
    link("#photos", "known", count(0), "answered"),
    count(UNSURE) > 0 && link("#photos/unsure", "unsure", count(UNSURE), "unsure"),
    link("#photos/unknown", "unknown", count(UNKNOWN), "unknown"),
    state.level !== own && [link("#photos/moved", null, movedByLevel(state.photos).length, "moved by the level"), el("small", "Update the model to keep this level.")],
  );
}

function drawClasses() {
  const figures = new Map(state.model.assessment.classes.map((each, at) => [each.name, { ...each, accepted: chosenLevel().accepted_by_class[at] }]));
  const answered = groupedBy(state.photos, (photo) => answerOf(photo));
  const rows = state.model.classes.map((name, index) => ({ photos: 0, ...figures.get(name), name, index, answered: answered.get(index)?.length ?? 0 }));
  const compare = (a, b) => (typeof a === "string" ? byName(a, b) : (a ?? -1) - (b ?? -1));
  rows.sort((a, b) => order.sign * compare(a[order.column], b[order.column]));
  const heading = ([column, text]) => {
    const sort = () => ((order = { column, sign: order.column === column ? -order.sign : 1 }), drawClasses());
    return el("th", { "aria-sort": order.column === column && (order.sign > 0 ? "ascending" : "descending") }, el("button", { onclick: sort }, text));
  };
  const columns = { name: "Class", photos: "Photos", accuracy: "Right class", accepted: "Accepted", confusions: "Most often taken for", answered: "New photos" };
  const line = (row) =>
    el("tr",
      el("td", el("a", { href: `#matrix-${row.index}` }, named(row.name))),
      el("td", row.photos ? number(row.photos) : "–"),
      [row.accuracy, row.accepted].map((share) => el("td", meter(share), percent(share))),
      el("td", row.confusions ? [named(row.confused_with), el("small", ` ×${row.confusions}`)] : ""),
      el("td", el("a", { href: `#photos/class-${row.index}` }, number(row.answered))),
    );
  const scrolled = parts.classes.querySelector(".scrolls")?.scrollTop;
  const table = el(".scrolls", el("table.classes", el("thead", el("tr", Object.entries(columns).map(heading))), el("tbody", rows.map(line))));
  fill(parts.classes, el("h2", "Classes"), table);
  if (scrolled) table.scrollTop = scrolled;
}

function countCells() {
  return [...groupedBy(state.training.heldOut, (row) => row.label)].flatMap(([label, rows]) =>
    [...groupedBy(rows, (row) => answerOf(row))].map(([answer, { length: count }]) => ({ label, answer, count, share: count / rows.length })),
  );
}

/** Every class, or of too many those in the largest confusions. */
function classesToShow(mistakes) {
  const every = state.model.classes.keys();
  const wanted = new Set([...mistakes.flatMap(({ label, answer }) => [label, answer]), ...every]);
  return [...wanted].slice(0, MOST_CLASSES).sort((a, b) => byName(className(a), className(b)));
}

const linkTo = ({ label, answer }) => `#matrix-${label}/${answer}`;

/** The confusion matrix. Only its cells that hold photos are elements, and each is a link to those photos. */
function confusions() {
  const cells = countCells();
  if (!cells.length) return el("p.note", "This model kept no answers for labelled photos. Run rcd calibrate on photos of its classes.");
  const mistakes = cells.filter(({ label, answer }) => answer >= 0 && answer !== label).sort((a, b) => b.count - a.count);
  const labels = classesToShow(mistakes);
  const answers = [...labels, UNKNOWN, ...(cells.some(({ answer }) => answer === UNSURE) ? [UNSURE] : [])];
  const [rowOf, columnOf] = [labels, answers].map((list) => new Map(list.map((each, place) => [each, place + 2])));
  const at = (row, column) => ({ "grid-area": `${row} / ${column}` });

  const cell = ({ label, answer, count, share }) => {
    const words = `${counted(count, "photo")} of ${isolated(className(label))} answered as ${isolated(answerText(answer))}`;
    const tone = answer === label ? "known" : answer < 0 ? "unknown" : "suspect";
    const style = { ...at(rowOf.get(label), columnOf.get(answer)), "--strength": `${Math.round(22 + 38 * Math.sqrt(share))}%` };
    return el("a.cell", { href: linkTo({ label, answer }), title: words, "aria-label": words, "data-tone": tone, style }, count < 1000 ? count : `${Math.round(count / 1000)}k`);
  };
  const matrix = el(".matrix", { style: { "--rows": labels.length, "--columns": answers.length } },
    el(".lines"),
    labels.map((label) => el("a.row-name", { href: `#matrix-${label}`, style: at(rowOf.get(label), 1) }, named(className(label)))),
    answers.map((answer) => el(".column-name", { style: at(1, columnOf.get(answer)) }, named(answerText(answer)))),
    cells.filter(({ label, answer }) => rowOf.has(label) && columnOf.has(answer)).map(cell),
  );
  const pair = (each) => el("a.chip", { href: linkTo(each) }, named(className(each.label)), icon("next"), named(className(each.answer)), el("b", number(each.count)));
  const isCut = labels.length < state.model.classes.length;
  return [
    el("p.note", "A row is a true class, and a column is the answer at the chosen level. Click a cell to see its photos.",
      isCut && ` Of ${number(state.model.classes.length)} classes, the ${labels.length} most confused are shown.`),
    el(".pairs", mistakes.slice(0, LISTED_PAIRS).map(pair)),
    el(".scrolls.sideways", matrix),
  ];
}

function draw() {
  if (state.route.tab !== "overview") return;
  if (!slider.isConnected) fill(page, el(".column", parts.verdict, el("section.card", parts.level, slider, ends, parts.effect), parts.classes, parts.matrix));
  drawVerdict();
  drawLevel();
  drawClasses();
  fill(parts.matrix, el("h2", "Confusion matrix"), state.training ? confusions() : el(".empty", emptyState({ title: "Matching the training photos" })));
}

export const startOverview = () => on("data", draw);
