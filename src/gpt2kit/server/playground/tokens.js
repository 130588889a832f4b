// Tokens on the page. The model's text is only ever set as `textContent`, so it stays text.
// A token is {id, name, logprob, alternatives}; its alternatives are {id, name, logprob}, likeliest first.

const PART_OF_A_CHARACTER = /^bytes:((?:\\x[0-9a-f]{2})+)$/;

export function tokensOf({ tokens, token_logprobs, top_logprobs, top_token_ids }) {
  return tokens.map((name, i) => ({
    id: top_token_ids[i][name],
    name,
    logprob: token_logprobs[i],
    alternatives: Object.entries(top_logprobs[i])
      .map(([name, logprob]) => ({ id: top_token_ids[i][name], name, logprob }))
      .sort((a, b) => b.logprob - a.logprob),
  }));
}

function bytesOf(name) {
  const part = PART_OF_A_CHARACTER.exec(name);
  if (!part) return new TextEncoder().encode(name);
  return Uint8Array.from(part[1].split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

export function label(name) {
  return (PART_OF_A_CHARACTER.exec(name)?.[1] ?? JSON.stringify(name).slice(1, -1).replace(/\\(["\\])/g, "$1"))
    .replaceAll(" ", "␣");
}

export function percent(probability) {
  return probability < 0.0001 ? "<0.01%" : `${(100 * probability).toFixed(probability < 0.01 ? 2 : 1)}%`;
}

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// The row of coloured tokens. It is one stop for the Tab key; the arrow keys move within it.
export class TokenView {
  #root;
  #onPick;
  #decoder;
  picked = -1;

  constructor(root, onPick, onEnter) {
    this.#root = root;
    this.#onPick = onPick;
    root.addEventListener("focusin", ({ target }) => this.pick([...root.children].indexOf(target)));
    root.addEventListener("keydown", (event) => {
      const last = root.children.length - 1;
      const next = { ArrowLeft: this.picked - 1, ArrowRight: this.picked + 1, Home: 0, End: last }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (next !== undefined) this.focus(next);
      else if (event.key === "Enter" || event.key === " ") onEnter();
      else return;
      event.preventDefault();
    });
  }

  show(tokens) {
    this.#root.replaceChildren();
    this.#decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    this.pick(-1);
    this.append(tokens);
  }

  append(tokens) {
    for (const { name, logprob } of tokens) {
      // A character that takes several tokens appears with the last of them.
      const text = this.#decoder.decode(bytesOf(name), { stream: true });
      const span = element("span", text.includes("\n") ? "token line" : "token", text);
      const probability = Math.exp(logprob);
      span.tabIndex = this.#root.children.length ? -1 : 0;
      span.title = percent(probability);
      span.setAttribute("role", "button");
      span.setAttribute("aria-label", `${name.trim() || label(name)}, ${span.title}`);
      span.style.setProperty("--likely", `${Math.round(100 * probability ** 0.4)}%`);
      this.#root.append(span);
    }
  }

  focus(index) {
    this.#root.children[index]?.focus();
  }

  pick(index) {
    this.picked = index;
    [...this.#root.children].forEach((span, i) => {
      span.classList.toggle("picked", i === index);
      span.tabIndex = i === Math.max(index, 0) ? 0 : -1;
    });
    this.#onPick(index);
  }
}
