// Calls to the server that served this page. The key stays in memory.

let key = "";

export function useKey(value) {
  key = value.trim();
}

async function call(path, body, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { headers, signal, ...post }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached: is it still running?");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const error = new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

export async function model() {
  return (await (await call("v1/models")).json()).data[0];
}

export async function classify(input, signal) {
  return (await (await call("v1/classify", { input }, signal)).json()).data[0];
}

// Yields each part of the one choice as it arrives.
export async function* complete(body, signal) {
  const response = await call("v1/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the text was finished.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      yield choices[0];
    }
  }
}
