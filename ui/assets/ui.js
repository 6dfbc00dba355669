// Keeps an open page current, and sends its actions. Reading, sorting and paging work without it.
"use strict";

const INTERVAL_MS = 1000;
const TOKEN = `strew token ${document.baseURI}`;
const main = document.getElementById("main");
const notice = document.getElementById("notice");
let paused = false;
let turn = 0;

// Changes only what differs, so that focus, scrolling and selections stay.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  news.forEach((node, index) => (index < olds.length ? morph(olds[index], node) : old.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

async function refresh() {
  const mine = ++turn;
  try {
    const text = await (await fetch(location.href)).text();
    const page = new DOMParser().parseFromString(text.replace(/<base [^>]*>/, ""), "text/html");
    if (mine !== turn) return;
    if (!page.getElementById("main")) return location.reload();
    morph(document.querySelector("nav"), page.querySelector("nav"));
    morph(main, page.getElementById("main"));
    light();
    if (notice.dataset.lost) say("");
  } catch {
    say("The daemon does not answer. This is the last that it showed.", "yes");
  }
}

function say(text, lost = "") {
  notice.textContent = text;
  notice.dataset.lost = lost;
}

async function follow() {
  if (!paused && !document.hidden && !main.querySelector("[data-still]")) await refresh();
  setTimeout(follow, INTERVAL_MS);
}

// Pointing at an element with data-key, or focusing it, lights those whose data-keys name it.
function light() {
  const key = main.querySelector("[data-key]:hover, [data-key]:focus")?.dataset.key;
  for (const element of main.querySelectorAll("[data-keys]")) {
    const isLit = element.dataset.keys.split(" ").includes(key);
    element.classList.toggle("lit", isLit);
    element.classList.toggle("dim", key !== undefined && !isLit);
  }
}

function act(button) {
  const dialog = document.getElementById("confirm");
  const [field, path] = [dialog.querySelector("input"), button.dataset.post];
  dialog.querySelector("h2").textContent = button.dataset.confirm ?? `${button.textContent}?`;
  field.value = sessionStorage.getItem(TOKEN) ?? "";
  dialog.returnValue = "";
  dialog.onclose = async () => {
    if (dialog.returnValue !== "yes") return;
    try {
      const headers = { Authorization: `Bearer ${field.value.trim()}` };
      const response = await fetch(path, { method: "POST", headers });
      if (response.ok) sessionStorage.setItem(TOKEN, field.value);
      say(response.ok ? "" : response.status === 403 ? "That is not the token." : await response.text());
    } catch (error) {
      say(`That did not work: ${error.message}`);
    }
    refresh();
  };
  dialog.showModal();
}

if (main) {
  main.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-post]");
    if (button) act(button);
  });
  main.addEventListener("input", ({ target }) => {
    if (target.type !== "search") return;
    const url = new URL(location);
    url.searchParams.set(target.name, target.value);
    url.searchParams.delete(target.dataset.resets);
    history.replaceState(null, "", url);
    refresh();
  });
  for (const kind of ["pointerover", "focusin", "focusout"]) main.addEventListener(kind, light);
  document.getElementById("pause").addEventListener("click", ({ target }) => {
    paused = !paused;
    target.setAttribute("aria-pressed", paused);
  });
  for (const log of main.querySelectorAll("[data-tail]")) log.scrollTop = log.scrollHeight;
  setTimeout(follow, INTERVAL_MS);
}
