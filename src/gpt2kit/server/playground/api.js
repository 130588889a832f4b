// Calls to the server that served this page. Every failure is an ApiError, in the page's own words.

// The key stays in memory: it is never stored with the rest of the state.
let key = "";

// Nobody can guess this, so the server's prefix cache keeps this page's texts from everyone else.
const prompt_cache_key = crypto.getRandomValues(new Uint32Array(4)).join();

export function useKey(value) {
  key = value.trim();
}

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

// What the page calls the API's fields.
const LABELS = Object.fromEntries(
  [...document.querySelectorAll("fieldset input")].map((input) => [
    input.name,
    input.labels[0].textContent.trim(),
  ]),
);

function refusal(status, { message = `The server answered ${status}.`, code, param } = {}) {
  let words = message
    .replace(/\w+/g, (word) => LABELS[word] ?? word)
    .replace(/^./, (first) => first.toUpperCase());
  if (status === 401) words = key && "That is not this server's key.";
  if (status === 429) words = "The server is busy. Try again in a moment.";
  if (status === 413 || code === "context_length_exceeded")
    words = "That is more than the model's window holds. Shorten it.";
  if (param === "logprobs") words = "That is more text than this server gives at once. Ask for fewer tokens.";
  return new ApiError(words, status);
}

async function call(path, body, signal) {
  if (/[^ -~]/.test(key)) throw refusal(401); // no header can carry it, so no server has it
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { headers, signal, ...post }).catch(() => {
    throw new ApiError("The server cannot be reached. Start gpt2kit serve again, then try once more.");
  });
  if (response.ok) return response;
  throw refusal(response.status, (await response.json().catch(() => null))?.error);
}

function cutOff() {
  return new ApiError(
    "The server stopped before the text was finished. Start gpt2kit serve again, then press Continue.",
  );
}

async function json(path, body, signal) {
  const response = await call(path, body, signal);
  return response.json().catch(() => Promise.reject(cutOff()));
}

export async function model() {
  return (await json("v1/models")).data[0];
}

export async function classify(input, signal) {
  return (await json("v1/classify", { input }, signal)).data[0];
}

export function inspect(ids, signal) {
  return json("v1/inspect", { prompt: ids }, signal);
}

// A token is {id, name, logprob, alternatives}. Its alternatives are [id, name, logprob], likeliest first.
const ALTERNATIVES = 8;

function completionTokens({ logprobs, prompt_token_ids }) {
  return logprobs.tokens.map((name, i) => {
    const ids = logprobs.top_token_ids[i];
    if (!ids) return { id: prompt_token_ids[0], name, logprob: null, alternatives: [] }; // nothing predicts the first
    const alternatives = Object.entries(logprobs.top_logprobs[i]).map(([other, logprob]) => [
      ids[other],
      other,
      logprob,
    ]);
    alternatives.sort((a, b) => b[2] - a[2]);
    return { id: ids[name], name, logprob: logprobs.token_logprobs[i], alternatives };
  });
}

function chatTokens({ logprobs }) {
  return logprobs.content.map(({ id, token, logprob, top_logprobs }) => {
    const alternatives = top_logprobs.map((other) => [other.id, other.token, other.logprob]);
    if (!top_logprobs.some((other) => other.id === id)) alternatives.push([id, token, logprob]);
    return { id, name: token, logprob, alternatives };
  });
}

// The tokens of a prompt, each with its probability after those before it.
export async function score(request, signal) {
  const scoring = { max_tokens: 0, echo: true, logprobs: ALTERNATIVES };
  const body = { ...request, ...scoring, prompt_cache_key, return_token_ids: true };
  return completionTokens((await json("v1/completions", body, signal)).choices[0]);
}

// Yields {text, tokens, promptIds, finishReason, droppedTurns} for whatever has arrived since the last time.
export async function* generate(request, signal) {
  const isChat = "messages" in request;
  const logprobs = isChat ? { logprobs: true, top_logprobs: ALTERNATIVES } : { logprobs: ALTERNATIVES };
  const body = { ...request, ...logprobs, prompt_cache_key, return_token_ids: true, stream: true };
  const response = await call(isChat ? "v1/chat/completions" : "v1/completions", body, signal);
  for await (const events of serverSentEvents(response)) {
    const choices = events.filter((event) => !event.error).map((event) => event.choices[0]);
    if (choices.length) {
      yield {
        text: choices.map((choice) => choice.text ?? choice.delta.content).join(""),
        tokens: choices.flatMap(isChat ? chatTokens : completionTokens),
        promptIds: choices[0].prompt_token_ids,
        finishReason: choices.at(-1).finish_reason,
        droppedTurns: events[0].dropped_turns ?? 0,
      };
    }
    if (events.at(-1)?.error) throw refusal(500, events.at(-1).error);
  }
}

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw cutOff();
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    const data = events.map((event) => event.slice("data: ".length));
    yield data.filter((each) => each !== "[DONE]").map((each) => JSON.parse(each));
    if (data.at(-1) === "[DONE]") return;
  }
}
