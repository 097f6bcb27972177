// The state of the service, which is asked for every second. This file owns `service`, the latest that came.

const POLL_MS = 1000, PATIENCE_MS = 15_000;
const VERDICTS = ["known", "unsure", "unknown"];

let service = null, latestRefresh = 0;
const count = (number) => number.toLocaleString("en");
const megabytes = (bytes) => `${count(Number((bytes / 1e6).toPrecision(3)))} MB`;

/** Resolves when the server next accepts the token. */
const nextContact = () => new Promise((resolve) => document.addEventListener("contact", resolve, { once: true }));

/** What has not changed is left alone, so that a selection in it lasts and a screen reader does not repeat it. */
function show(selector, ...children) {
  const place = find(selector), fresh = element("div", ...children);
  if (fresh.innerHTML !== place.innerHTML) place.replaceChildren(...fresh.childNodes);
}

async function refresh() {
  const own = ++latestRefresh;
  const outcome = await ask("model", { signal: AbortSignal.timeout(PATIENCE_MS) }).then((reply) => reply.json()).catch((error) => error);
  if (own !== latestRefresh) return;  // It was sent with an earlier token.
  const failed = outcome instanceof Error;
  find("#connection").hidden = !failed;
  find("#connection form").hidden = !(outcome instanceof TokenError);
  if (failed) {
    show("#connection h2", outcome.message);
    show("#connection p", service ? "The figures below are the last that came." : "");
    return;
  }
  service = outcome;
  showModel(service);
  showDrift(service);
  showCounts(service);
  showKept(service.kept);
  document.dispatchEvent(new Event("contact"));
}

function showModel({ id, classes, threshold, reload_error }) {
  const otherwise = threshold === null ? "has no threshold, so it accepts every photo" : "answers “unknown” if a photo fits none";
  show("#model-id", id);
  show("#about", `It knows ${count(classes.length)} ${classes.length === 1 ? "class" : "classes"}, and ${otherwise}.`);
  show("#stale p", reload_error ?? "");
  find("#stale").hidden = !reload_error;
  find("#service").hidden = false;
}

function showDrift({ drift, drift_text, next_steps }) {
  const isFlagged = Boolean(drift?.recent || drift?.overall);
  find("#drift").classList.toggle("flagged", isFlagged);
  show("#drift h2", isFlagged ? "The photos have drifted" : "Drift");
  show("#drift p", drift_text);
  show("#steps", ...next_steps.map((step) => element("li", step.purpose, ...step.commands.map((line) => element("pre", line)))));
}

function showCounts({ classes, counts }) {
  const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
  const rows = classes.map((name, at) => [element("bdi", ...breakable(name)), VERDICTS.map((verdict) => counts[verdict][at])]);
  rows.sort(([, one], [, other]) => total(other) - total(one));
  rows.unshift([element("strong", "All"), VERDICTS.map((verdict) => total(counts[verdict]))]);
  show("#counts tbody", ...rows.map(([name, numbers]) => row(name, ...numbers.map(count))));
}

function showKept(kept) {
  show("#privacy", kept ? "The server logs each answer, and may keep the photo." : "The server keeps none.");
  find("#kept").hidden = !kept;
  if (!kept) return;
  show("#kept tbody", row("Sample of all photos", count(kept.sample)), row("Other rejected or unsure photos", count(kept.rejected)));
  find("#kept meter").value = kept.bytes / kept.max_bytes;
  show("#kept-size", `${megabytes(kept.bytes)} of ${megabytes(kept.max_bytes)} in ${kept.folder}. The oldest files make room for new ones.`);
  const lost = kept.lost ? `Photos and rows of the log that were not kept: ${count(kept.lost)}.` : "";
  show("#kept-error", kept.error ? `Writing fails: ${kept.error} ${lost}` : lost);
}

async function follow() {
  await refresh();
  setTimeout(() => requestAnimationFrame(follow), POLL_MS);  // A hidden tab gets no frame, and so asks for nothing.
}

find("#api").href = addressOf("docs");
find("#connection form").onsubmit = (event) => {
  event.preventDefault();
  useToken(find("#token").value);
  refresh();
};
follow();
