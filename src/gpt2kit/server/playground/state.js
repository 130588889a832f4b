// All that the page knows, and what follows from it. `update` is the only way to change it.
//
// A text is never changed, only replaced, so Undo is a list of earlier ones. It has:
//   model         the identity of the model that made it, as its token ids mean nothing to another
//   request       what was sent: {prompt, raw}, {prompt, input} or {messages}
//   fields        the boxes as they were then, for Undo
//   lead          the prompt as plain text, or null where a template was put around it
//   promptIds     what the model read
//   promptTokens  the same, scored; null until something needs them
//   tokens        what was generated
//   length        of their text, if a stop string begins within the last
//   seed, isEnded, droppedTurns

const STORAGE_PREFIX = "gpt2kit-1-";
const KEPT = ["model", "mode", "fields", "prediction", "picked", "panel", "histories"];
const EMPTY_HISTORY = { text: null, past: [], future: [] };

export const state = {
  model: null, // the entry of /v1/models
  mode: "complete", // or "chat" or "classify"
  fields: {}, // the controls that were changed, by name
  histories: {}, // by mode: the text, and {text, fields} for each step of Undo and Redo
  prediction: null, // a classifier's
  picked: null, // an index into the prompt's tokens and then the generated ones
  panel: "alternatives", // or "inside"

  connection: "connecting", // or "connected", "locked" or "lost"
  isRunning: false,
  status: "",
  error: "",
  inspection: null, // {key, result} or {key, error}
  ...restore(),
};

const listeners = [];

export function subscribe(listener) {
  listeners.push(listener);
}

export function update(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

// Session storage lasts through a reload or Back, and leaves nothing behind on a shared computer.
function restore() {
  try {
    const stored = KEPT.map((name) => [name, JSON.parse(sessionStorage.getItem(STORAGE_PREFIX + name))]);
    return Object.fromEntries(stored.filter(([, value]) => value !== null));
  } catch {
    return {}; // storage is turned off
  }
}

const saved = {};

// Stores the parts that have changed, as the histories may be megabytes.
export function save() {
  for (const name of KEPT.filter((name) => state[name] !== saved[name])) {
    saved[name] = state[name];
    // Where the browser's quota is too small, the oldest steps of Undo are left out.
    [Infinity, 16, 4, 1, 0].some((steps) => store(name, steps));
  }
}

function store(name, steps) {
  const shorten = (key, value) => {
    const isSteps = (key === "past" || key === "future") && Array.isArray(value);
    return isSteps ? value.slice(Math.max(0, value.length - steps)) : value;
  };
  try {
    sessionStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(state[name], shorten));
    return true;
  } catch {
    return false;
  }
}

// A control's value. One that was never changed follows the server's model and limits.
export function field(name) {
  const defaults = {
    prompt: (state.model?.task ?? "text") === "text" ? "Every effort moves you" : "",
    max_tokens: String(Math.min(80, state.model?.max_tokens ?? 80)),
    temperature: "0.8",
    top_k: "50",
  };
  return state.fields[name] ?? defaults[name] ?? "";
}

export function history() {
  return state.histories[state.mode] ?? EMPTY_HISTORY;
}

export function identity(model) {
  return model && `${model.id} ${model.task} ${model.fingerprint}`;
}

export function isFromThisModel(text) {
  return text?.model === identity(state.model);
}

export function tokenAt(index) {
  const { text } = history();
  if (!text || index === null) return undefined;
  return index < text.promptIds.length
    ? text.promptTokens?.[index]
    : text.tokens[index - text.promptIds.length];
}

export function isInsideOpen() {
  return state.panel === "inside" && state.picked !== null;
}

// Attention is drawn on the prompt too, so Inside needs its tokens.
export function wantsPromptTokens() {
  return Boolean(field("scoresPrompt") || field("showsIds") || isInsideOpen());
}

// The ids up to the picked token, if Inside is open on it.
export function idsToInspect() {
  const { text } = history();
  if (!isInsideOpen() || !isFromThisModel(text)) return null;
  return [...text.promptIds, ...text.tokens.map(({ id }) => id)].slice(0, state.picked + 1);
}

// The server's answer for the picked token, once it has come.
export function inspection() {
  return state.inspection?.key === idsToInspect()?.join() ? state.inspection : null;
}
