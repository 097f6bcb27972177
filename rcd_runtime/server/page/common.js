const find = (selector, within = document) => within.querySelector(selector);

/** An element with these children. A string among them stays text. */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** A name as texts, between which a line may break after each underscore. */
const breakable = (name) => name.split(/(?<=_)/).flatMap((piece) => [piece, element("wbr")]);

const row = (...cells) => element("tr", ...cells.map((cell) => element("td", cell)));
