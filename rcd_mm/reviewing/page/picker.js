// Choosing a class by typing part of its name, or naming a new one.

import { $, clamp, counted, el, fill, holdsText, icon, named } from "./dom.js";
import { NEGATIVE, labelText, state } from "./state.js";

const MOST_LISTED = 100;

const dialog = $("#picker");
const [input, list] = [dialog.querySelector("input"), $("#picker-list")];
let [request, options, current] = [null, [], 0];

/** Ask for the label of `count` photos, and pass it to `onChosen`. With `isNew`, a new name comes first. */
export function pickLabel({ count, suggested = [], isNew = false }, onChosen) {
  request = { suggested, isNew, onChosen };
  $("#picker-title").textContent = `${isNew ? "Make a new class of" : "Relabel"} ${counted(count, "photo")}`;
  input.placeholder = isNew ? "Name the class" : "Type a class, or a new name";
  input.value = "";
  listOptions();
  dialog.showModal();
}

const simplified = (name) => name.toLowerCase().replace(/[\s_-]+/g, " ").trim();

function listOptions() {
  const typed = /[^\s\p{Default_Ignorable_Code_Point}]/u.test(input.value) ? input.value.replace(/\s+/g, " ").trim() : "";
  const known = new Set(state.model.classes);
  const all = [...new Set([...request.suggested, ...[...state.decisions.values()].filter((label) => !known.has(label)), ...known])];
  const words = simplified(typed).split(" ");
  const isExact = (label) => simplified(label) === simplified(typed);
  const noteOf = (label) => (request.suggested.includes(label) ? "suggested" : known.has(label) ? "" : "new class");
  options = all
    .filter((label) => label !== NEGATIVE && (typed || !request.isNew) && words.every((word) => holdsText(label, word)))
    .sort((a, b) => isExact(b) - isExact(a))
    .slice(0, MOST_LISTED)
    .map((label) => ({ label, sign: "tag", note: noteOf(label) }));
  // A class named "junk" is most likely a slip, but it is the user's to make.
  if (typed && !all.some(isExact) && !isExact(NEGATIVE)) {
    options.splice(request.isNew ? 0 : options.length, 0, { label: typed, sign: "plus", note: "make this class" });
  }
  if (isExact(NEGATIVE) || (isExact("junk") && !all.some(isExact))) options.unshift({ label: NEGATIVE, sign: "negative", note: "photos of no class" });
  const rows = options.map(({ label, sign, note }, index) =>
    el(".option", { id: `option-${index}`, role: "option", onclick: () => choose(index), onpointermove: () => highlight(index) },
      icon(sign), named(labelText(label)), el("small", note)),
  );
  fill(list, rows.length ? rows : el("p", "Ten or more varied photos make a good class."));
  highlight(0);
}

function highlight(index) {
  current = clamp(index, 0, options.length - 1);
  for (const [at, row] of [...list.children].entries()) row.setAttribute("aria-selected", at === current);
  input.setAttribute("aria-activedescendant", `option-${current}`);
  list.children[current]?.scrollIntoView({ block: "nearest" });
}

function choose(index) {
  if (!options[index]) return;
  dialog.close();
  request.onChosen(options[index].label);
}

input.addEventListener("input", listOptions);
input.addEventListener("keydown", (event) => {
  // While an input method composes a word, these keys are its own.
  if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
  event.preventDefault();
  event.stopPropagation();
  if (event.key === "Enter") choose(current);
  else highlight(current + (event.key === "ArrowDown" ? 1 : -1));
});
