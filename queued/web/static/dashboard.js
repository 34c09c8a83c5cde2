// Every page works without this file. It adds refreshing in place, and two conveniences.

const INTERVAL = 5000;
const live = document.querySelector("#live");

// Changes only what differs, so that focus, scrolling and open sections stay as they are.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const before = [...old.childNodes];
  const after = [...fresh.childNodes];
  before.forEach((child, n) => (n < after.length ? patch(child, after[n]) : child.remove()));
  old.append(...after.slice(before.length));
}

function show(state) {
  live.dataset.state = state;
  live.textContent = state;
}

async function refresh() {
  // Not location.href: fetch refuses an address that has a password in it.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { signal: AbortSignal.timeout(60000) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  patch(document.querySelector("main"), page.querySelector("main"));
  live.hidden = !page.querySelector("#live");
}

async function keepFresh() {
  const start = performance.now();
  const wanted = () => live.dataset.state !== "Frozen";
  if (wanted() && !document.hidden && getSelection().isCollapsed) {
    const state = await refresh().then(() => "Live", () => "Out of date");
    if (wanted()) show(state);
  }
  // A page that is slow to make is asked for less often.
  const pause = Math.min(Math.max(INTERVAL, 20 * (performance.now() - start)), 12 * INTERVAL);
  if (!live.hidden) setTimeout(keepFresh, pause);
}

if (live) {
  live.hidden = false;
  live.addEventListener("click", () => show(live.dataset.state === "Frozen" ? "Live" : "Frozen"));
  setTimeout(keepFresh, INTERVAL);
}

// Names are exact, and a pasted one often comes with a space.
document.addEventListener("change", ({ target }) => {
  if (["text", "search"].includes(target.type)) target.value = target.value.trim();
});

const all = document.querySelector("#select-all");
if (all) {
  const boxes = [...all.form.querySelectorAll("[name=id]")];
  all.hidden = false;
  all.form.addEventListener("change", ({ target }) => {
    if (target === all) boxes.forEach((box) => (box.checked = all.checked));
    all.checked = boxes.every((box) => box.checked);
    all.indeterminate = !all.checked && boxes.some((box) => box.checked);
  });
}
