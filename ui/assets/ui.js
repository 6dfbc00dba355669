// Keeps an open page current, and sends its actions. Reading, sorting and paging work without it.
"use strict";

const INTERVAL_MS = 1000;
// A daemon that takes longer gets a notice, and later a new request.
const LATE_MS = 4000;
const TIMEOUT_MS = 15000;
const TOKEN = `strew token ${document.baseURI}`;
const NO_ANSWER = "The daemon does not answer.";
const main = document.getElementById("main");
const notice = document.getElementById("notice");
let paused = false;
let turn = 0;

// A node of the new page takes the place of the first old one with the same key.
function keyOf(node) {
  const label = node.matches?.("a, button") ? node.textContent : "";
  return `${node.nodeName} ${node.dataset?.id ?? label}`;
}

// Changes only what differs, so that focus, scrolling and selections stay.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("[data-log]") && (fresh.matches("[data-keeps]") || isBeingRead(old))) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const spare = new Map([...old.childNodes].map((node) => [keyOf(node), []]));
  for (const node of old.childNodes) spare.get(keyOf(node)).push(node);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
  if (old.matches("[data-log][data-follows]")) scrollToEnd(old);
}

function scrollToEnd(log) {
  const text = log.querySelector("pre");
  text.scrollTop = text.scrollHeight;
}

// A log stands still while the reader has scrolled up in it, or has selected some of it.
function isBeingRead(log) {
  const text = log.querySelector("pre");
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode(text, true);
  const hasScrolled = text.scrollHeight - text.scrollTop - text.clientHeight > 8;
  return log.classList.toggle("held", log.matches("[data-follows]") && (hasSelection || hasScrolled));
}

async function refresh() {
  const mine = ++turn;
  const sayLost = (why) => mine === turn && say(`${why} This is the last that it showed.`, true);
  const late = setTimeout(sayLost, LATE_MS, NO_ANSWER);
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const text = await response.text();
    if (mine !== turn) return;
    if (response.status === 401) return location.reload();
    // A proxy answers with a page of its own while the daemon is down.
    if (!text.includes('<p id="notice"')) return sayLost(`${NO_ANSWER} A proxy says ${response.status}.`);
    const page = new DOMParser().parseFromString(text.replace(/<base [^>]*>/, ""), "text/html");
    if (response.status === 503 && !main.querySelector("#problem")) {
      return sayLost(page.getElementById("problem").textContent);
    }
    show(page);
  } catch {
    sayLost(NO_ANSWER);
  } finally {
    clearTimeout(late);
  }
}

function show(page) {
  const focused = document.activeElement;
  for (const part of [".skip", "nav", "#main"]) morph(document.querySelector(part), page.querySelector(part));
  // A row that has moved has lost the focus.
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  for (const filter of main.querySelectorAll("input[type=search]")) {
    if (filter !== focused) filter.value = filter.defaultValue;
  }
  light();
  if (notice.matches(".stale")) say("");
}

function say(text, isStale = false) {
  if (notice.textContent !== text) notice.textContent = text;
  notice.classList.toggle("stale", isStale);
}

async function follow() {
  if (!paused && !document.hidden && !main.querySelector("[data-still]")) await refresh();
  setTimeout(follow, INTERVAL_MS);
}

// Shows this page with another query, and does not load it anew.
async function stay(url) {
  const [, part] = url.split("#");
  history.replaceState(null, "", url);
  await refresh();
  if (part) document.getElementById(part)?.closest("section").scrollIntoView();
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

function ask(button) {
  const dialog = document.getElementById("confirm");
  const field = dialog.querySelector("input");
  const path = button.dataset.post;
  dialog.querySelector("h2").textContent = button.dataset.confirm ?? `${button.textContent}?`;
  field.value = sessionStorage.getItem(TOKEN) ?? "";
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "yes" && post(path, field.value.trim());
  dialog.showModal();
}

async function post(path, token) {
  // The browser would refuse to put anything else in a header.
  if (!/^[!-~]+$/.test(token)) return say("That is not the token.");
  try {
    const headers = { Authorization: `Bearer ${token}` };
    const response = await fetch(path, { method: "POST", headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 403) return say("That is not the token.");
    if (!response.ok) {
      const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain");
      return say(isOurs ? await response.text() : `${NO_ANSWER} A proxy says ${response.status}.`);
    }
    sessionStorage.setItem(TOKEN, token);
    document.getElementById("leave").hidden = false;
    say("");
    refresh();
  } catch {
    say(`${NO_ANSWER} It may or may not have done that.`);
  }
}

if (main) {
  main.addEventListener("click", (event) => {
    const button = event.target.closest("[data-post]");
    if (button) ask(button);
    const link = event.target.closest("a[data-stays]");
    if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      stay(link.getAttribute("href"));
    }
  });
  main.addEventListener("input", ({ target }) => {
    if (target.type !== "search") return;
    const url = new URL(location);
    url.searchParams.set(target.name, target.value);
    url.searchParams.delete(target.dataset.resets);
    stay(url.pathname + url.search);
  });
  for (const kind of ["pointerover", "focusin", "focusout"]) main.addEventListener(kind, light);
  notice.addEventListener("click", () => notice.matches(".stale") || say(""));
  document.getElementById("pause").addEventListener("click", ({ target }) => {
    paused = !paused;
    target.setAttribute("aria-pressed", paused);
  });
  const leave = document.getElementById("leave");
  leave.hidden &&= !sessionStorage.getItem(TOKEN);
  leave.addEventListener("submit", () => sessionStorage.removeItem(TOKEN));
  main.querySelectorAll("[data-log][data-follows]").forEach(scrollToEnd);
  setTimeout(follow, INTERVAL_MS);
}
