// Adds a task's new lines to its page as they come.

const INTERVAL = 1000;
const MOST_LINES = 2000;
// A task's last lines are stored a moment after its end.
const POLLS_AFTER_END = 2;
const log = document.querySelector("#log-lines");
const live = document.querySelector("#live");

async function addNewLines() {
  const address = `${location.origin}${log.dataset.address}?after=${log.dataset.after}`;
  const response = await fetch(address, { signal: AbortSignal.timeout(60000) });
  const lines = await response.json();
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  for (const { id, tone, text } of lines.slice(-MOST_LINES)) {
    const line = document.createElement("span");
    line.className = `line ${tone}`;
    line.textContent = `${text}\n`;
    log.append(line);
    log.dataset.after = id;
  }
  if (!isAtEnd) return;
  while (log.childElementCount > MOST_LINES) log.firstElementChild.remove();
  log.scrollTop = log.scrollHeight;
}

async function follow(pollsLeft) {
  if (!document.hidden && live?.dataset.state !== "Frozen") {
    // The page's own refresh reports an outage.
    await addNewLines().catch(() => {});
    if (!live || live.hidden) pollsLeft -= 1;
  }
  if (pollsLeft) setTimeout(follow, INTERVAL, pollsLeft);
}

if (log) {
  log.scrollTop = log.scrollHeight;
  if (live) setTimeout(follow, INTERVAL, POLLS_AFTER_END);
}
