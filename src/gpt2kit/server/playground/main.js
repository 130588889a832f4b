// Connects events to actions, and the state to the page. Focus and scrolling are managed here.

import * as actions from "./actions.js";
import { $, all } from "./dom.js";
import { render } from "./render.js";
import { history, save, state, subscribe, tokenAt, update } from "./state.js";
import { layout, spanOf } from "./text.js";

const POLL_MILLISECONDS = 3000;
const narrow = matchMedia("(width < 52rem)"); // where the panel is a sheet over the page

// Buttons

function isEnabled(button) {
  return button.getAttribute("aria-disabled") !== "true";
}

// Handles clicks on whatever matches `selector`, now or later.
function onClick(selector, action) {
  document.addEventListener("click", (event) => {
    const target = event.target.closest(selector);
    if (target && isEnabled(target)) action(target, event);
  });
}

// For buttons that make a new text: a double click counts once.
function onRequest(selector, action) {
  onClick(selector, (target, event) => {
    if (event.detail === 2) return;
    isFollowing = true;
    action(target);
  });
}

onRequest("#generate", actions.submit);
onRequest("#more", actions.goOn);
onRequest("#score", actions.score);
onRequest("#new-chat", actions.newChat);
onRequest("#alternatives button", (button) => {
  isFollowing = false; // the place of the branch is what matters
  spanOf(state.picked).focus();
  actions.choose(tokenAt(state.picked).alternatives[all("#alternatives button").indexOf(button)]);
});
onClick("#stop", actions.stop);
onClick("#undo", actions.undo);
onClick("#redo", actions.redo);
onClick("#copy", actions.copy);
onClick("#reuse-seed", () => actions.setFields({ seed: String(history().text.seed) }));
onClick("[data-mode]", ({ dataset }) => actions.setMode(dataset.mode));
onClick("[data-panel]", ({ dataset }) => {
  update({ panel: dataset.panel });
  if (state.picked !== null) pick(state.picked);
});
onClick(".head", ({ dataset }) => actions.setFields({ layer: dataset.layer, head: dataset.head }));

document.addEventListener("input", ({ target }) => {
  if (target.name)
    actions.setFields({ [target.name]: target.type === "checkbox" ? target.checked : target.value });
});
$("request").addEventListener("submit", (event) => event.preventDefault());
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  actions.unlock($("key").value).then(focusFirstBox);
});

// Picking a token. The text is one stop for the Tab key, and the arrow keys move within it.

function pick(index) {
  isFollowing = false;
  update({ picked: index });
  spanOf(index)?.scrollIntoView({ block: "nearest" });
}

function close() {
  if ($("panel").contains(document.activeElement)) spanOf(state.picked)?.focus();
  update({ picked: null });
}

// Before the other handlers, which may replace what was clicked.
document.addEventListener(
  "click",
  ({ target }) => {
    if (narrow.matches && state.picked !== null && !target.closest("#panel, .token")) close();
  },
  true,
);
onClick(".token", ({ dataset }) => pick(Number(dataset.first)));
onClick("#parts button", ({ dataset }) => pick(Number(dataset.index)));
onClick("#close", close);

$("output").addEventListener("keyup", ({ key, target }) => {
  if (key === "Tab" && state.picked === null) pick(Number(target.dataset.first));
});
$("output").addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const { shown, start } = layout();
  const here = state.picked ?? Number(event.target.dataset.first);
  const forward = $("output").matches(":dir(rtl)") ? -1 : 1;
  const next = {
    ArrowLeft: here - forward,
    ArrowRight: here + forward,
    Home: start,
    End: start + shown.length - 1,
  }[event.key];
  if (event.key === "Enter" || event.key === " ") {
    pick(here);
    document.querySelector("#alternatives button, #inside:not([hidden]) select")?.focus();
  } else if (next === undefined) {
    return;
  } else if (spanOf(next)) {
    pick(next);
    spanOf(next)?.focus();
  }
  event.preventDefault();
});
$("alternatives").addEventListener("keydown", (event) => {
  const side = { ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[event.key];
  if (!side) return;
  event.target.closest("li")[side]?.firstChild.focus();
  event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // Enter and Esc belong to the input method
  if (event.key === "Escape") {
    if (!$("panel").contains(event.target)) actions.stop();
    close();
  }
  const isInOneLineBox = event.target.matches("#message, fieldset input") && !event.shiftKey;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || isInOneLineBox)) {
    event.preventDefault();
    if (!event.repeat) $("generate").click();
  }
});

// Following a stream, until the reader scrolls up from it.

let isFollowing = false;
let scrolled = { top: 0, height: 0 };

function endOfText() {
  return state.mode === "chat" ? $("request") : document.querySelector(".facts");
}

addEventListener("scroll", () => {
  const height = document.documentElement.scrollHeight;
  // A page that gets shorter scrolls up too.
  if (scrollY < scrolled.top && height >= scrolled.height) isFollowing = false;
  if (state.isRunning && scrollY > scrolled.top && scrollY + innerHeight >= height - 1) isFollowing = true;
  scrolled = { top: scrollY, height };
});

let followed = null;

function follow() {
  const tokens = history().text?.tokens;
  if (isFollowing && state.isRunning && tokens !== followed) endOfText().scrollIntoView({ block: "nearest" });
  followed = tokens;
}

// Starting

function focusFirstBox() {
  if (state.connection === "locked") $("key").focus();
  else $(state.mode === "chat" ? "message" : "prompt").focus({ preventScroll: true });
}

let saving = null;

function saveSoon() {
  clearTimeout(saving);
  saving = setTimeout(save, 1000);
}

function poll() {
  if (!document.hidden && !state.isRunning && state.connection !== "locked")
    actions.connect().catch(() => {});
}

subscribe(render);
subscribe(follow);
subscribe(actions.fetchWhatIsMissing);
subscribe(saveSoon);
addEventListener("pagehide", () => {
  actions.stop();
  save();
});
addEventListener("resize", render);
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MILLISECONDS);

render();
actions.unlock("").then(focusFirstBox);
