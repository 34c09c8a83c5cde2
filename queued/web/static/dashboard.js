// Every page works without this file. It adds refreshing in place, and some conveniences.

import "./refresh.js";
import "./log.js";

// Names are exact, and a pasted one often comes with a space.
document.addEventListener("change", ({ target }) => {
  if (["text", "search"].includes(target.type)) target.value = target.value.trim();
});

// A link that changes one filter takes along what has been typed into the others.
document.addEventListener("click", ({ target }) => {
  const link = target.closest("a[data-form]");
  if (!link) return;
  const address = new URL(link.href);
  for (const { type, name, value } of document.getElementById(link.dataset.form).elements) {
    if (!["text", "search"].includes(type)) continue;
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  link.href = address;
});

const all = document.querySelector("#select-all");
if (all) {
  const boxes = [...all.form.querySelectorAll("[name=id]")];
  const summarise = () => {
    all.checked = boxes.every((box) => box.checked);
    all.indeterminate = !all.checked && boxes.some((box) => box.checked);
  };
  // Ticks and focus are kept by task id, for a reload or a way back to this page.
  const remember = () => {
    const ticked = boxes.filter((box) => box.checked).map((box) => box.value);
    const row = document.activeElement.closest("tr[data-key]");
    const place = row && [...row.querySelectorAll("a, input")].indexOf(document.activeElement);
    history.replaceState({ ticked, row: row?.dataset.key, place }, "");
  };
  const restore = () => {
    const given = boxes.filter((box) => box.defaultChecked).map((box) => box.value);
    const { ticked = given, row, place } = history.state ?? {};
    boxes.forEach((box) => (box.checked = ticked.includes(box.value)));
    summarise();
    const kept = boxes.find((box) => box.value === row)?.closest("tr");
    kept?.querySelectorAll("a, input")[place]?.focus({ preventScroll: true });
  };
  all.hidden = false;
  all.form.addEventListener("change", ({ target }) => {
    if (target === all) boxes.forEach((box) => (box.checked = all.checked));
    summarise();
    remember();
  });
  document.addEventListener("focusin", remember);
  addEventListener("pageshow", restore);
}
