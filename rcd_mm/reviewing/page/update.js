// Writing the updated model, the figures before and after, and the way back to the first model.

import { settled } from "./decisions.js";
import { $, counted, el, emptyState, icon, isolated, levelText, named, number, percent, showPanel } from "./dom.js";
import { figure, rejection } from "./overview.js";
import { ask, pollNow } from "./server.js";
import { chosenLevel, on, state } from "./state.js";

const TITLE = "Update the model";

/** The number of the update that this tab waits for. */
let awaited = null;

const showState = (words) => showPanel("update", TITLE, el(".empty", emptyState(words)));
const showFailure = (title, text) => showState({ sign: "warning", title, text });

export function updateModel() {
  if (state.model.cannot_update) {
    const text = `${state.model.cannot_update} Your decisions are saved all the same, in a file that rcd fit reads:`;
    return showState({ sign: "warning", title: "This model cannot be updated", text, code: state.model.decisions_file });
  }
  const level = state.level === state.model.own_level ? null : chosenLevel().level;
  begin("update", { level }, { title: "Fitting the model to your decisions", text: "This takes a few seconds. The model that you started from stays as it is." });
}

export const goBack = () => begin("back", {}, { title: `Going back to ${isolated(state.model.first_name)}` });

async function begin(path, body, words) {
  showState(words);
  await settled();
  try {
    ({ number: awaited } = await ask(path, body));
    pollNow();
  } catch (error) {
    showFailure("No model was written", error.message);
  }
}

function watch() {
  const update = state.status?.update;
  $("[data-do=update]").classList.toggle("busy", update?.state === "running" && !state.fault);
  const isOver = update?.number > awaited || (update?.number === awaited && update.state === "over");
  if (awaited === null || !(isOver || state.fault)) return;
  awaited = null;
  if (state.fault) showFailure("The update may not have finished", state.fault);
  else if (update.error) showFailure("No model was written", update.error);
  else showLastUpdate();
}

function change(before, after, text, moreIsBetter = null) {
  if (text(before) === text(after)) return text(after);
  const isJudged = moreIsBetter !== null && before != null && after != null;
  return [el("s", text(before)), " → ", el(`span${isJudged ? (after > before === moreIsBetter ? ".better" : ".worse") : ""}`, text(after))];
}

/** How the model on show differs from the first. */
export function showLastUpdate() {
  const { update, folder, first_name: firstName } = state.model;
  if (!update) {
    const text = "The page shows its answers, at its own level. Your decisions stay, and so does the updated model's folder until the next update replaces it. A server that reads that folder still answers with the update. To take it out of service, copy this folder over it:";
    return showState({ sign: "check", title: `Back at ${isolated(firstName)}`, text, code: folder });
  }
  const { before, after, classes, added, relabelled, unchanged, left_out: leftOut, negatives_before: negativesBefore, negatives_after: negativesAfter, notes, level, level_before } = update;
  const compared = (name, key, moreIsBetter) => figure(change(before[key], after[key], percent, moreIsBetter), name);
  const sizes = ["photos_before", "photos_after"].map((key) => classes.filter((each) => each[key]).length);
  const moved = (each) => Math.abs(each.photos_after - each.photos_before) + Math.abs((each.after?.accuracy ?? 0) - (each.before?.accuracy ?? 0));
  const line = (each) => {
    const cell = (key) => el("td", each.photos_before ? change(each.before?.[key], each.after?.[key], percent, true) : percent(each.after?.[key]));
    const photos = each.photos_before ? change(each.photos_before, each.photos_after, number) : number(each.photos_after);
    return el("tr", el("td", named(each.name), !each.photos_before && el("span.chip", "new")), el("td", photos), cell("accuracy"), cell("accepted"));
  };
  const done = [`${counted(added, "photo")} added`, relabelled && `${number(relabelled)} relabelled`, unchanged && `${number(unchanged)} known already`, leftOut && `${number(leftOut)} left out`];
  showPanel(
    "result",
    "Before and after",
    el("p.written", icon("check"), el("span", "Saved in ", el("code", named(folder)), `: ${done.filter(Boolean).join(", ")}. The page now shows this model's answers.`)),
    el("button", { "data-do": "back" }, icon("undo"), "Go back to", named(firstName)),
    notes.map((note) => el("p.remark", icon("warning"), el("span", note))),
    el(".figures",
      figure(change(...sizes, number), "Classes"),
      figure(change(negativesBefore, negativesAfter, number), "Negatives learnt"),
      figure(change(level_before, level, (each) => (each === null ? "none" : levelText(each))), "Level"),
      compared("Right class", "accuracy", true),
      compared("Wrong among accepted known photos", "wrong_among_accepted", false),
      figure(change(rejection(before), rejection(after), String), "Unknown photos rejected"),
    ),
    el("p.note", "Each model is measured on its own photos, each left out in turn, so new and harder photos can lower a figure. Without photos of no class, rejection is an estimate."),
    el("table",
      el("thead", el("tr", ["Class", "Photos", "Right class", "Accepted"].map((name) => el("th", name)))),
      el("tbody", classes.toSorted((a, b) => !b.photos_before - !a.photos_before || moved(b) - moved(a)).map(line)),
    ),
  );
}

export const startUpdate = () => on("status", watch);
