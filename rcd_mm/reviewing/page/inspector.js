// The side panel that explains the current photo. Enlarged, it fills the window.

import { $, el, emptyState, fill, icon, levelText, meter, named } from "./dom.js";
import { ask, pictureOf } from "./server.js";
import { NEGATIVE, className, labelText, on, ownLevel, state } from "./state.js";

/** A photo that the cursor only passes over costs no request. */
const PAUSE_MS = 90;

const panel = $("#inspector");
const [stage, summary, reasons] = [el(".stage"), el(".summary"), el(".reasons")];
let [current, request, showsRegions] = [null, null, false];

export function toggleRegions() {
  showsRegions = !showsRegions;
  draw();
}

function draw() {
  const photo = state.shown.find(({ id }) => id === state.cursor);
  document.body.classList.toggle("enlarged", state.isEnlarged);
  const key = photo ? JSON.stringify([photo.id, state.model.model, showsRegions, state.isEnlarged, !state.training]) : state.shown.length > 0;
  if (photo) drawSummary(photo);
  if (key === current) return;
  current = key;
  request?.abort();
  if (!photo) return fill(panel, state.shown.length > 0 && el(".empty", emptyState({ sign: "photo", title: "Select a photo", text: "This panel then says why the model answered as it did. Press ? for the keys." })));
  if (!stage.isConnected) fill(panel, stage, el(".details", summary, reasons));
  const { signal } = (request = new AbortController());
  const picture = el("img", { src: pictureOf(photo.id), alt: photo.name });
  const button = (command, sign, name) => el(`button.icon.${command}`, { "data-do": command, "aria-label": name, title: name }, icon(sign));
  fill(
    stage,
    picture,
    el("button.regions", { "data-do": "regions", "aria-pressed": String(showsRegions), title: "What the model saw, and which regions counted (R)" }, "Regions"),
    button("enlarge", state.isEnlarged ? "close" : "enlarge", state.isEnlarged ? "Close (Esc)" : "Enlarge (Space)"),
    state.isEnlarged && [button("previous", "back", "Previous photo"), button("next", "next", "Next photo")],
  );
  fill(reasons);
  setTimeout(() => signal.aborted || (sharpen(picture, photo, signal), explain(photo, signal)), PAUSE_MS);
}

/** Replace the thumbnail, once the large picture has arrived. */
function sharpen(picture, photo, signal) {
  const large = el("img", { src: showsRegions ? `${pictureOf(photo.id, "regions")}?model=${state.model.model}` : pictureOf(photo.id, "large"), alt: photo.name });
  const notice = el(".notice", showsRegions && [el(".spinner"), "Finding the regions that counted"]);
  stage.append(notice);
  signal.addEventListener("abort", () => large.complete || large.removeAttribute("src"));
  large.onload = () => (picture.replaceWith(large), fill(notice, showsRegions && "The bright regions counted most (an approximation)"));
  large.onerror = () => fill(notice, showsRegions ? "The regions could not be found" : "This photo cannot be read any more");
}

function drawSummary(photo) {
  const { title, note, tone, choices } = state.view.describe(photo);
  const decided = state.decisions.get(photo.id);
  const many = state.selection.size > 1 ? ` for all ${state.selection.size}` : "";
  const choice = (label, place) =>
    el("button.choice", { "data-do": "choose", "data-place": place, "aria-pressed": String(label === decided) }, el("kbd", place + 1), named(labelText(label)));
  fill(
    summary,
    el("h2", { "data-tone": tone }, el("i.dot"), named(title)),
    el("p.note", note),
    el("p.file", named(photo.name)),
    decided && el("p.decided", icon(decided === NEGATIVE ? "negative" : "check"), "Your decision: ", named(labelText(decided))),
    !decided && photo.learnt != null && el("p.decided", icon("check"), "The model has learnt it as ", named(labelText(className(photo.learnt)))),
    el("h3", `Choose${many}`),
    choices.map(choice),
    photo.twin != null && [el("h3", "It repeats this photo"), el("img.twin", { src: pictureOf(photo.twin), alt: "" })],
  );
}

async function explain(photo, signal) {
  const answer = await ask(`photos/${photo.id}/explanation`, null, signal).catch((error) => ({ error: error.message }));
  if (signal.aborted) return;
  if (answer.error) return fill(reasons, el("p.note", answer.error));
  const { words, percentile, neighbours } = answer;
  const neighbour = ({ id, label, similarity }) =>
    el(id === null ? "figure.bare" : "figure", id !== null && el("img", { src: pictureOf(id), alt: "" }),
      el("figcaption", named(labelText(label)), el("small", { title: "The cosine of their features" }, similarity.toFixed(2))));
  const isOtherLevel = state.level !== state.model.own_level;
  fill(
    reasons,
    words && [el("h3", isOtherLevel ? `Why, at the model's own ${levelText(ownLevel().level)}` : "Why"), el("p", words)],
    percentile !== null && el(".percentile", meter(percentile / 100), el("small", "Where its score stands among known photos")),
    neighbours.length > 0 && [el("h3", "Nearest training photos"), el(".neighbours", neighbours.map(neighbour))],
    neighbours.some(({ id }) => id === null) && !state.model.train && el("p.note", "Start with --train DATA to see their pictures."),
  );
}

export const startInspector = () => on("view selection", draw);
