// Swaps in a fresh copy of the page's content. Without it, everything else still works.
const live = document.getElementById("live");
const stale = document.getElementById("stale");
const main = document.querySelector("main[data-live]");
let movedAt = 0;

// Never under someone who is typing, selecting, or about to press a button that may then move.
const busy = () =>
  document.hidden || !live.checked || !getSelection().isCollapsed ||
  main.querySelector("input:focus, select:focus, form[data-edited]") ||
  (matchMedia("(hover)").matches && Date.now() - movedAt < 3000 && main.querySelector("tr:hover"));

// Says what a link or button does, so that the focus returns to it, and never to its neighbour.
const identity = (control) =>
  control.form ? control.form.action + new URLSearchParams(
    [...new FormData(control.form)].filter(([name]) => name !== "back")) : control.href;

async function refresh() {
  if (busy()) return;
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  if (response.redirected || (!response.ok && response.status !== 404)) throw new Error();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (busy()) return;
  const focused = main.contains(document.activeElement) && identity(document.activeElement);
  const twins = () => [...main.querySelectorAll("a, button")].filter((c) => identity(c) === focused);
  const place = twins().indexOf(document.activeElement);
  main.replaceChildren(...fresh.childNodes);
  twins()[place]?.focus({ preventScroll: true });
  stale.hidden = true;
}

async function loop() {
  await refresh().catch(() => (stale.hidden = false));
  setTimeout(loop, 5000);
}

if (main) {
  document.querySelector("footer").hidden = false;
  main.addEventListener("input", (event) => (event.target.form.dataset.edited = ""));
  main.addEventListener("pointermove", () => (movedAt = Date.now()));
  setTimeout(loop, 5000);
}

// A notice is shown once, and not again on a reload.
const address = new URL(location);
["done", "count"].forEach((name) => address.searchParams.delete(name));
history.replaceState(null, "", address);
