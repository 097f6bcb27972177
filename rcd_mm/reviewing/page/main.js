// The page's start, and the step from the address to what the grid shows.

import { commands, sectionActions, startCommands } from "./commands.js";
import { $, emptyState, fill, holdsText } from "./dom.js";
import { startFrame } from "./frame.js";
import { draw, showSections, startGrid } from "./grid.js";
import { startInspector } from "./inspector.js";
import { startOverview } from "./overview.js";
import { deselectHidden, forgetSelection, startSelection } from "./selection.js";
import { follow, takeWaiting } from "./server.js";
import { changed, isDone, on, state } from "./state.js";
import { startUpdate } from "./update.js";
import { currentView } from "./views.js";

function readAddress() {
  const [tab, part = ""] = location.hash.slice(1).split("/");
  const isTab = /^(photos|groups|suspects|overview|matrix-\d+)$/.test(tab);
  state.route = { tab: isTab ? tab : "photos", part };
  forgetSelection();
  document.body.classList.remove("with-sidebar");
  $("#browse").hidden = state.route.tab === "overview";
  $("#overview").hidden = !$("#browse").hidden;
  $("#grid").scrollTop = 0;
  takeWaiting();
  if (state.model) changed("route", "data");
}

function showView() {
  if (!state.model || state.route.tab === "overview") return;
  const view = (state.view = currentView());
  const hidesDone = state.hideDone && !view.chosen.showsDone;
  const isShown = (photo) => !(hidesDone && isDone(photo)) && (!state.search || holdsText(photo.name, state.search));
  const sections = view.sections.map((each) => ({ ...each, photos: each.photos.filter(isShown) })).filter((each) => each.photos.length);
  state.shown = sections.flatMap((section) => section.photos);
  deselectHidden();
  showSections(sections);
  $("#empty").hidden = sections.length > 0;
  if (!sections.length) fill($("#empty"), emptyState(whyEmpty(view)));
  changed("view");
}

function whyEmpty(view) {
  if (!view.sections.some((section) => section.photos.length)) return view.empty;
  if (state.search) return { sign: "search", title: "No file name here holds that text" };
  return { sign: "check", title: "All decided", text: "Update the model to teach it these decisions." };
}

function followControl(selector, name, valueOf) {
  const control = $(selector);
  state[name] = valueOf(control);
  control.addEventListener("input", () => {
    state[name] = valueOf(control);
    $("#grid").scrollTop = 0;
    showView();
  });
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
on("data decisions", showView);
on("selection", () => draw(true));
followControl("#search", "search", (control) => control.value.trim());
followControl("#hide-done", "hideDone", (control) => control.checked);
startGrid(sectionActions);
startSelection(commands.enlarge);
startFrame();
startInspector();
startOverview();
startUpdate();
startCommands();
addEventListener("hashchange", readAddress);
readAddress();
follow();
