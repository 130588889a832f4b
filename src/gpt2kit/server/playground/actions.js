// What people can do. Each action calls the server or changes the state, and draws nothing.

import * as api from "./api.js";
import {
  field,
  history,
  identity,
  idsToInspect,
  isFromThisModel,
  state,
  update,
  wantsPromptTokens,
} from "./state.js";
import { plural, textOf } from "./tokens.js";

const UNDO_STEPS = 50;
const SETTINGS = [...document.querySelectorAll("fieldset input")];

export function setFields(changes) {
  update({ fields: { ...state.fields, ...changes } });
}

// The server

// Asks which model is served, as the server may have been restarted with another.
export async function connect() {
  try {
    const model = await api.model();
    const changes = { model, connection: "connected" };
    if (state.connection === "locked") changes.error = "";
    if (identity(model) !== identity(state.model)) {
      const talks = model.has_chat_template && model.task === "text";
      changes.mode = model.task === "classify" ? "classify" : talks ? "chat" : "complete";
      changes.prediction = changes.inspection = changes.picked = null;
    }
    if (model.max_tokens !== state.model?.max_tokens && Number(state.fields.max_tokens) > model.max_tokens) {
      changes.fields = { ...state.fields, max_tokens: String(model.max_tokens) };
    }
    update(changes);
  } catch (error) {
    update({ connection: error.status === 401 ? "locked" : "lost" });
    throw error;
  }
}

export function unlock(key) {
  api.useKey(key);
  return connect().catch((error) => update({ error: error.message }));
}

let running = null; // the AbortController of the request under way

// One request at a time: a new one ends the last. `work(signal)` gives the status to show.
async function run(work) {
  stop();
  const own = (running = new AbortController());
  update({ isRunning: true, status: "Working…", error: "" });
  const outcome = { status: "" };
  try {
    const before = state.mode;
    await connect();
    own.signal.throwIfAborted();
    outcome.status =
      state.mode === before ? await work(own.signal) : `The server now runs ${state.model.id}.`;
  } catch (error) {
    outcome.error = error.message;
  }
  if (running !== own) return;
  running = null;
  update({ ...outcome, isRunning: false });
}

export function stop() {
  if (!running) return;
  running.abort();
  running = null;
  update({ isRunning: false, status: "Stopped." });
}

// Undo and Redo

function withHistory(changes) {
  return { histories: { ...state.histories, [state.mode]: { ...history(), ...changes } } };
}

function boxes() {
  const names = state.mode === "chat" ? ["message"] : ["prompt", "input", "raw"];
  return Object.fromEntries(names.map((name) => [name, field(name)]));
}

// Shows a new text, and keeps the old one for Undo: with its prompt or, in a chat, the message that followed it.
function replaceText(next, changes = {}) {
  const { text, past } = history();
  const isChat = state.mode === "chat";
  const sent = next?.request === text?.request ? undefined : next?.fields;
  const steps = text || isChat ? [...past, { text, fields: isChat ? sent : text.fields }] : past;
  update({
    picked: null,
    ...changes,
    ...withHistory({ text: next, past: steps.slice(-UNDO_STEPS), future: [] }),
  });
}

function amendText(changes) {
  update(withHistory({ text: { ...history().text, ...changes } }));
}

function travel(from, to) {
  stop();
  const { text, [from]: origin, [to]: destination } = history();
  const step = origin.at(-1);
  update({
    ...withHistory({
      text: step.text,
      [from]: origin.slice(0, -1),
      [to]: [...destination, { text, fields: boxes() }],
    }),
    fields: { ...state.fields, ...step.fields },
    picked: null,
    status: "",
    error: "",
  });
}

export const undo = () => travel("past", "future");
export const redo = () => travel("future", "past");

export function newChat() {
  stop();
  replaceText(null, { status: "", error: "" });
}

export function setMode(mode) {
  stop();
  update({ mode, picked: null, status: "", error: "" });
}

// Generating

function settings() {
  const invalid = SETTINGS.find((input) => !input.validity.valid);
  if (invalid) {
    invalid.closest("details").open = true;
    const kind = invalid.step === "any" ? "a number" : "a whole number";
    const [low, high] = [invalid.min, invalid.max].map((limit) => Number(limit).toLocaleString("en"));
    throw new Error(`${invalid.labels[0].textContent.trim()} must be ${kind} from ${low} to ${high}.`);
  }
  const given = SETTINGS.filter(({ name }) => field(name) !== "");
  return Object.fromEntries(given.map(({ name }) => [name, Number(field(name))]));
}

function newText(request, lead) {
  const seed = Math.floor(Math.random() * 1_000_000); // drawn here, so that it can be shown and used again
  return {
    model: identity(state.model),
    request,
    fields: boxes(),
    lead,
    seed,
    promptTokens: null,
    tokens: [],
  };
}

function textFromPrompt() {
  const prompt = field("prompt");
  const isInstruction = state.model.task === "instruct" && !field("raw");
  return isInstruction
    ? newText({ prompt, input: field("input") }, null)
    : newText({ prompt, raw: true }, prompt);
}

function textFromMessage() {
  if (!field("message").trim()) throw new Error("Write a message first.");
  const { text } = history();
  const earlier = text ? [...text.request.messages, { role: "assistant", content: answerOf(text) }] : [];
  const system = field("system").trim() ? [{ role: "system", content: field("system") }] : [];
  const turns = earlier.filter(({ role }) => role !== "system");
  return newText({ messages: [...system, ...turns, { role: "user", content: field("message") }] }, null);
}

// What Copy gives: a prompt with its continuation, or else the answer alone.
export function answerOf({ request, lead, tokens, length }) {
  const generated = textOf(tokens).slice(0, length);
  return request.messages ? generated.trimStart() : (lead ?? "") + generated;
}

function marked(token) {
  return state.model.eos_token_ids.includes(token.id) ? { ...token, isEnd: true } : token;
}

// A chat template's next turn may end a reply. The server sends those tokens, but not their text:
// `received` is the text that it sent for all but the first `earlier` tokens.
function withoutStop(tokens, earlier, received) {
  const start = textOf(tokens).indexOf(received, textOf(tokens.slice(0, earlier)).length);
  if (start < 0) return {};
  const length = start + received.length;
  let count = tokens.length;
  while (count && textOf(tokens.slice(0, count - 1)).length >= length) count -= 1;
  return { tokens: tokens.slice(0, count), length };
}

// Generates after `text.tokens`. What is on the page is replaced only once the server has begun to answer.
async function extend(text, signal, changes) {
  const options = { seed: text.seed, ...settings() };
  const request = { ...text.request, ...options, generated_token_ids: text.tokens.map(({ id }) => id) };
  const started = performance.now();
  let tokens = text.tokens;
  let isEnded = false;
  let received = "";
  for await (const part of api.generate(request, signal)) {
    signal.throwIfAborted();
    tokens = [...tokens, ...part.tokens.map(marked)];
    received += part.text;
    isEnded = part.finishReason === "stop";
    if (!part.promptIds) {
      amendText({ tokens, isEnded });
      continue;
    }
    const { droppedTurns } = part;
    const promptIds = part.promptIds.slice(0, part.promptIds.length - text.tokens.length);
    const promptTokens = promptIds.length === text.promptTokens?.length ? text.promptTokens : null;
    replaceText(
      { ...text, seed: options.seed, promptIds, promptTokens, droppedTurns, tokens, isEnded },
      changes?.(),
    );
  }
  if (isEnded && !tokens.at(-1).isEnd) amendText(withoutStop(tokens, text.tokens.length, received));
  const seconds = ((performance.now() - started) / 1000).toFixed(2);
  return `${plural(tokens.length - text.tokens.length, "token")} in ${seconds} s.${isEnded ? " The model ended the text." : ""}`;
}

async function classify(signal) {
  if (!field("prompt").trim()) throw new Error("Write a text first.");
  const prediction = await api.classify(field("prompt"), signal);
  update({ prediction });
  return state.model.problem_type === "regression"
    ? "Scored."
    : `Labelled ${prediction.labels.join(", ") || "with none"}.`;
}

function send(signal) {
  const text = textFromMessage();
  // The box is emptied once the answer begins, unless the next message is in it already.
  const isUnchanged = () => field("message") === text.fields.message;
  return extend(text, signal, () => (isUnchanged() ? { fields: { ...state.fields, message: "" } } : {}));
}

export function submit() {
  return run((signal) => {
    if (state.mode === "classify") return classify(signal);
    if (state.mode === "chat") return send(signal);
    return extend(textFromPrompt(), signal);
  });
}

function extendOwn(text, signal, changes) {
  if (!isFromThisModel(text))
    throw new Error("The server now runs another model, which cannot go on with this text.");
  return extend(text, signal, changes);
}

export function goOn() {
  return run((signal) => extendOwn(history().text, signal));
}

// Puts one of the picked token's alternatives in its place, and goes on from there.
export function choose([id, name, logprob]) {
  const { picked } = state;
  let { text } = history();
  const { alternatives } = text.promptTokens?.[picked] ?? text.tokens[picked - text.promptIds.length];
  if (picked < text.promptIds.length) {
    // By id, because the same text can be tokenised in other ways.
    const promptIds = text.promptIds.slice(0, picked);
    const promptTokens = text.promptTokens.slice(0, picked);
    text = { ...text, request: { prompt: promptIds }, lead: textOf(promptTokens), promptIds, promptTokens };
  }
  const token = marked({ id, name, logprob, alternatives });
  const branch = {
    ...text,
    length: undefined,
    tokens: [...text.tokens.slice(0, picked - text.promptIds.length), token],
  };
  if (!token.isEnd) return run((signal) => extendOwn(branch, signal, () => ({ picked })));
  stop();
  replaceText({ ...branch, isEnded: true }, { picked, status: "The text ends there.", error: "" });
}

export function score() {
  return run(async (signal) => {
    const text = textFromPrompt();
    const promptTokens = await api.score(text.request, signal);
    const promptIds = promptTokens.map(({ id }) => id);
    replaceText({ ...text, promptIds, promptTokens }, { fields: { ...state.fields, scoresPrompt: true } });
    return `Read ${plural(promptIds.length, "token")}.`;
  });
}

export function copy() {
  const text = answerOf(history().text);
  // A page on plain HTTP from another machine has no `navigator.clipboard`, but may answer a copy event.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  update({ status: isCopied ? "Copied." : "The browser did not allow copying: select the text instead." });
}

// Fetching what the state calls for

// Keeps one request going for the latest `ids`, and abandons it when they change.
function follower(request) {
  let current = { key: undefined, controller: null };
  return (ids) => {
    const key = state.connection === "connected" ? ids?.join() : undefined;
    if (key === current.key) return;
    current.controller?.abort();
    current = { key, controller: new AbortController() };
    if (key !== undefined) request(ids, current.controller.signal);
  };
}

const followPrompt = follower(async (ids, signal) => {
  try {
    const promptTokens = await api.score({ prompt: ids }, signal);
    if (!signal.aborted) amendText({ promptTokens });
  } catch (error) {
    if (!signal.aborted) update({ error: error.message });
  }
});

const followPicked = follower(async (ids, signal) => {
  const outcome = await api.inspect(ids, signal).then(
    (result) => ({ result }),
    (error) => ({ error: error.message }),
  );
  if (!signal.aborted) update({ inspection: { key: ids.join(), ...outcome } });
});

let warmedServer = null;

// A server takes seconds to import torch for Inside, so it is asked to while the first text is being read.
function warmUpInside() {
  if (warmedServer === state.model.created) return;
  warmedServer = state.model.created;
  api.inspect([0]).catch(() => {}); // the panel will say what is wrong, if it is opened
}

export function fetchWhatIsMissing() {
  const { text } = history();
  if (state.connection === "connected" && isFromThisModel(text) && !state.isRunning) warmUpInside();
  followPrompt(isFromThisModel(text) && wantsPromptTokens() && !text.promptTokens ? text.promptIds : null);
  followPicked(idsToInspect());
}
