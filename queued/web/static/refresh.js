// Refreshes a page in place, and says so whenever what it shows is not current.

const INTERVAL = 5000;
// A page that was read longer ago than this is out of date.
const OLDEST = 9000;
const live = document.querySelector("#live");
const banner = document.querySelector("#stale");

// What a node stands for. A link that leads elsewhere is another link.
function identity(node) {
  const key = node.id || node.dataset?.key || node.getAttribute?.("href") || "";
  return `${node.nodeName} ${key}`;
}

// Changes only what differs. Focus, ticks and open sections stay with what they belonged to.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-own")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unused = new Map();
  for (const child of old.childNodes) {
    if (!unused.has(identity(child))) unused.set(identity(child), []);
    unused.get(identity(child)).push(child);
  }
  const children = [...fresh.childNodes].map((child) => {
    const kept = unused.get(identity(child))?.shift();
    if (kept) patch(kept, child);
    return kept ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, n) => {
    if (old.childNodes[n] !== child) old.insertBefore(child, old.childNodes[n] ?? null);
  });
}

// Null on the page of an outage, which has no figures.
let readAt = document.querySelector("#problem") ? null : Date.now();
let dueAt = Date.now() + INTERVAL;
let failure = null;
let isFrozen = false;
let isFetching = false;
// Where the mouse is, and the control under it that the latest answer would have moved.
let pointer = null;
let held = null;

function underPointer() {
  const element = pointer && document.elementFromPoint(pointer.x, pointer.y);
  return element?.closest("main :is(a, button, input, summary)") ?? null;
}

// Patches the page, unless that would put something else under the pointer.
function patchUnlessMoving(main, fresh) {
  const [control, before] = [underPointer(), main.cloneNode(true)];
  patch(main, fresh);
  if (control && underPointer() !== control) {
    patch(main, before);
    held = underPointer();
    return false;
  }
  held = null;
  return true;
}

const isSelecting = () => !getSelection().isCollapsed;
const isWanted = () => !isFrozen && !isSelecting() && !document.hidden;

function condition() {
  if (isFrozen) return ["Frozen", "Refreshing is stopped."];
  if (isSelecting()) return ["Paused", "Refreshing is paused while text is selected."];
  if (failure || readAt === null) return ["Out of date", failure];
  if (held) return ["Paused", "Refreshing is paused, so that nothing moves under the pointer."];
  if (Date.now() > readAt + OLDEST) return ["Out of date", "The dashboard has not answered yet."];
  return ["Live", null];
}

function age() {
  const seconds = Math.round((Date.now() - readAt) / 1000);
  const [count, unit] =
    seconds < 120 ? [seconds, "second"]
    : seconds < 7200 ? [Math.floor(seconds / 60), "minute"]
    : [Math.floor(seconds / 3600), "hour"];
  return new Intl.RelativeTimeFormat("en").format(-count, unit);
}

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showState() {
  const [state, cause] = condition();
  live.dataset.state = state;
  write(live, state);
  const isFailing = state === "Out of date";
  banner.hidden = !cause || readAt === null || (!isFailing && !held && Date.now() < dueAt);
  if (banner.hidden) return;
  banner.className = `notice ${isFailing ? "bad" : "plain"}`;
  write(banner.firstElementChild, cause);
  write(banner.lastElementChild, `This page was read ${age()}.`);
  // "Now" and "a minute ago" stop being true.
  if (!isSelecting()) for (const time of document.querySelectorAll("time")) write(time, time.title);
}

async function refresh() {
  // Not location.href: fetch refuses an address that has a password in it.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { signal: AbortSignal.timeout(60000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const main = document.querySelector("main");
  if (!response.ok) {
    const problem = page.querySelector("#problem")?.textContent;
    failure = problem ?? `The dashboard answered with the status ${response.status}.`;
    if (readAt !== null) return;
    if (response.status === 503 && problem) write(main.querySelector("#problem"), problem);
    else if (problem) location.reload();
  } else if (readAt === null) {
    location.reload();
  } else if (response.redirected || !page.querySelector("main#content")) {
    failure = "Another page answered. Reload, in case you must sign in again.";
  } else if (isWanted()) {
    const focused = document.activeElement;
    const isPatched = patchUnlessMoving(main, page.querySelector("main"));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    failure = null;
    if (!isPatched) return;
    live.hidden = !page.querySelector("#live");
    readAt = Date.now();
  }
}

async function tick() {
  if (live.hidden) return;
  if (!isFetching && isWanted() && Date.now() >= dueAt) {
    isFetching = true;
    showState();
    const start = Date.now();
    await refresh().catch(() => (failure = "The dashboard cannot be reached."));
    isFetching = false;
    if (failure || held || readAt >= start) dueAt = start + INTERVAL;
  }
  showState();
}

if (live) {
  live.hidden = false;
  live.addEventListener("click", () => {
    isFrozen = !isFrozen;
    tick();
  });
  const notePointer = ({ type, pointerType, clientX: x, clientY: y }) => {
    pointer = type === "pointermove" && pointerType === "mouse" ? { x, y } : null;
    if (held && underPointer() !== held) {
      dueAt = Date.now();
      tick();
    }
  };
  document.addEventListener("pointermove", notePointer);
  document.documentElement.addEventListener("pointerleave", notePointer);
  document.addEventListener("selectionchange", tick);
  document.addEventListener("visibilitychange", tick);
  setInterval(tick, 1000);
  showState();
}
