// What surrounds the grid: the tabs, the sidebar, the bar of actions, and news of long work and of faults.

import { history } from "./decisions.js";
import { $, counted, el, fill, holdsText, icon, levelText, named, number } from "./dom.js";
import { pictureOf, takeWaiting } from "./server.js";
import { changed, chosenLevel, isDone, on, setLevel, state } from "./state.js";

const LINKS_WORTH_A_FILTER = 14;

function drawTop() {
  const { model, route, training, groups, status } = state;
  const counts = { photos: status.total, groups: groups?.answer?.groups?.length, suspects: training?.suspects?.length };
  for (const tab of $("#tabs").children) {
    const isCurrent = tab.dataset.tab === (route.tab.startsWith("matrix-") ? "overview" : route.tab);
    tab.ariaCurrent = isCurrent ? "page" : null;
    if (tab.firstElementChild) tab.firstElementChild.textContent = counts[tab.dataset.tab] ? number(counts[tab.dataset.tab]) : "";
  }
  Object.assign($("#model-name"), { textContent: model.name, title: model.folder });
  document.title = `${model.name} · rcd review`;
  const saved = state.savedDecisions > 0 && [icon("check"), `${counted(state.savedDecisions, "decision")} saved`];
  fill($("#saved"), state.unsaved ? "Saving…" : saved).title = model.decisions_file;
  $("[data-do=undo]").disabled = !history.done.length;
  $("[data-do=redo]").disabled = !history.undone.length;
}

function drawStatus() {
  const { task, error, decisions_error: fileError } = state.status ?? {};
  const fault = state.fault ?? error ?? fileError;
  $("#banner").hidden = !fault;
  if (fault && $("#banner").textContent !== fault) fill($("#banner"), icon("warning"), fault);
  $("#task").hidden = !task || Boolean(state.fault);
  if (!task) return;
  const minutes = Math.round(task.seconds_left / 60);
  const left = minutes ? `, about ${counted(minutes, "minute")} left` : "";
  $("#task span").textContent = `${task.text}: ${number(task.done)} of ${number(task.total)}${left}`;
  Object.assign($("#task progress"), { max: task.total, value: task.done });
}

function drawNotices() {
  if (!state.view) return;
  const [waiting, missing] = [state.waiting.length, state.shown.length && state.view.missing];
  const unreadable = state.route.tab === "photos" && state.shown.length && state.unreadable.length;
  const level = state.level !== state.model.own_level && levelText(chosenLevel().level);
  const origin = state.model.update && state.model.first_name;
  const words = JSON.stringify([waiting, missing, level, unreadable, origin]);
  if ($("#notices").words === words) return;
  const showWaiting = () => (takeWaiting(), changed("data", "status"));
  fill(
    $("#notices"),
    waiting > 0 && el("button.chip", { onclick: showWaiting }, `Show ${number(waiting)} more`),
    level && el("button.chip", { onclick: () => setLevel(state.model.own_level), title: "Back to the model's level" }, `Level ${level}`, icon("close")),
    origin && el("button.chip", { "data-do": "lastUpdate", title: "Before and after, and the way back" }, "Updated from", named(origin)),
    unreadable > 0 && el("a.chip.warning", { href: "#photos/unreadable" }, `${number(unreadable)} unreadable`),
    missing > 0 && el("span.chip.warning", { title: "They are not among the photos that --train names" }, `${counted(missing, "photo")} not found`),
  ).words = words;
}

function sidebarLink(link) {
  const count = link.count ?? link.photos.length;
  const done = link.showsDone ? 0 : link.photos.filter(isDone).length;
  const mark = link.cover === undefined ? link.tone && el("i.dot") : el("img", { src: pictureOf(link.cover), alt: "", loading: "lazy" });
  const attributes = {
    href: `#${state.route.tab}/${link.part}`,
    "aria-current": link.part === state.view.chosen.part && "true",
    "data-tone": link.tone,
    style: { "--done": `${count && (100 * done) / count}%` },
  };
  return el(count ? "a" : "a.nothing", attributes, mark, named(link.title), count > 0 && done === count && icon("check"), el("span", number(count)));
}

function drawSidebar() {
  const { links, heading, back } = state.view;
  const filter = $("#list-filter");
  filter.hidden = links.length < LINKS_WORTH_A_FILTER;
  const parts = new Set(links[0].sections);
  const matching = [...parts].filter((link) => filter.hidden || holdsText(link.title, filter.value));
  fill(
    $("#sidebar nav"),
    back && el("a.back", { href: back }, icon("back"), "Overview"),
    links.filter((link) => !parts.has(link)).map(sidebarLink),
    parts.size > 0 && el("h3", heading),
    matching.map(sidebarLink),
  );
}

function drawActions() {
  const { size } = state.selection;
  $("#actions").hidden = !size;
  $("#selected").textContent = `${number(size)} selected`;
  $("[data-do=withdraw]").disabled = ![...state.selection].some((id) => state.decisions.has(id));
  $("#grid").setAttribute("aria-activedescendant", state.cursor === null ? "" : `photo-${state.cursor}`);
}

export function startFrame() {
  on("data decisions route", drawTop);
  on("status", drawStatus);
  on("view status", drawNotices);
  on("view", drawSidebar);
  on("view selection", drawActions);
  $("#list-filter").addEventListener("input", drawSidebar);
}
