// A card for each photo that is given. This file owns the queue of uploads.

const AT_ONCE = 4;
const SYSTEM_FILE = /^(\.|(thumbs\.db|desktop\.ini|__macosx)$)/i;

const waiting = [];
let sending = 0;
const digits = (number) => Number(number.toPrecision(4));

/** Send a file when its turn comes. If the token is refused, it waits for a better one. */
async function upload(route, file) {
  if (sending === AT_ONCE) await new Promise((resolve) => waiting.push(resolve));
  else sending += 1;
  try {
    for (;;) {
      try {
        return await ask(route, { method: "POST", body: await formOf(file) });
      } catch (error) {
        if (!(error instanceof TokenError)) throw error;
        await nextContact();
      }
    }
  } finally {
    if (waiting.length) waiting.shift()();
    else sending -= 1;
  }
}

/** Left to `fetch`, a file that is too large or has gone would look like a server that is away. */
async function formOf(file) {
  if (file.size > service?.max_body_bytes) throw new Error(`The file is over this server's limit of ${megabytes(service.max_body_bytes)}.`);
  const contents = await file.arrayBuffer().catch(() => {
    throw new Error("The browser cannot read this file. It may have been moved or changed.");
  });
  const form = new FormData();
  form.append("files", new Blob([contents]), file.name);
  return form;
}

function explain(answer) {
  const sure = answer.confidence === null ? "" : `${Math.floor(answer.confidence * 100)}% sure`;
  if (answer.verdict === "known") return sure && `${sure}, if it is of a known class.`;
  if (answer.verdict === "unsure") return `Perhaps ${answer.closest}, but only ${sure}.`;
  return `The closest class is ${answer.closest}.`;
}

function newCard(name) {
  const card = document.importNode(find("template").content.firstElementChild, true);
  find(".name", card).textContent = name;
  return card;
}

function write(card, tone, title, why = "") {
  card.className = tone;
  find("h2", card).replaceChildren(...breakable(title));
  find(".why", card).replaceChildren(...breakable(why));
}

async function fill(card, file) {
  write(card, "", "Waiting…");
  find("button", card).hidden = true;
  try {
    const [answer] = await (await upload("predict", file)).json();
    write(card, answer.verdict, answer.prediction ?? { unknown: "Unknown", unsure: "Unsure" }[answer.verdict], explain(answer));
    const needed = answer.threshold === null ? "" : `; accepted from ${digits(answer.threshold)}`;
    find(".score", card).textContent = `Score ${digits(answer.score)}${needed}`;
    find(".model", card).textContent = `Model ${answer.model_id}`;
    showPicture(find("img", card), file, () => upload("preview", file).then((reply) => reply.blob()));
  } catch (error) {
    write(card, "error", "No answer", error.message);
    find("button", card).hidden = !(error instanceof PassingError);
    find("button", card).onclick = () => fill(card, file);
  }
}

/** Few browsers decode HEIC or TIFF, so `converted` gets a picture from the server instead. */
function showPicture(picture, blob, converted) {
  picture.onload = picture.onerror = (event) => {
    URL.revokeObjectURL(picture.src);
    picture.style.visibility = event.type === "error" ? "hidden" : "";
    if (event.type === "error") converted?.().then((jpeg) => showPicture(picture, jpeg), () => {});
  };
  picture.src = URL.createObjectURL(blob);
}

function take(files) {
  const cards = new DocumentFragment();
  for (const file of files) fill(cards.appendChild(newCard(file.name)), file);
  find("#answers").prepend(cards);
}

/** The files of a dropped entry, at any depth. */
async function filesIn(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader(), children = [];
  for (let some; (some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length;) children.push(...some);
  children.sort((one, other) => one.name.localeCompare(other.name, "en", { numeric: true }));
  return (await Promise.all(children.filter((child) => !SYSTEM_FILE.test(child.name)).map(filesIn))).flat();
}

async function takeFolder(entry) {
  const files = await filesIn(entry).catch(() => null);
  if (files?.length) return take(files);
  const card = newCard(entry.name);
  write(card, "error", "No answer", files ? "This folder holds no files." : "The browser cannot read this folder.");
  find("#answers").prepend(card);
}

function takeItems(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const isFolder = (item) => item.webkitGetAsEntry()?.isDirectory;
  take(items.filter((item) => !isFolder(item)).map((item) => item.getAsFile()));
  for (const item of items.filter(isFolder)) takeFolder(item.webkitGetAsEntry());
}

find("#files").onchange = (event) => {
  take(event.target.files);
  event.target.value = "";
};
document.onpaste = (event) => takeItems(event.clipboardData);
document.ondragover = (event) => {
  event.preventDefault();
  find("#drop").classList.add("over");
};
document.ondragleave = () => find("#drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  document.ondragleave();
  takeItems(event.dataTransfer);
};
