// From tokens to what people read. Nothing here touches the page or the state.

const PART_OF_A_CHARACTER = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const encoder = new TextEncoder();
const segmenter = new Intl.Segmenter();

function bytesOf({ name, isEnd }) {
  const part = PART_OF_A_CHARACTER.exec(name);
  if (!part) return encoder.encode(isEnd ? "" : name);
  return Uint8Array.from(part[1].split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

// The exact text. A token that ends it is no part of it.
export function textOf(tokens) {
  const bytes = Uint8Array.from(tokens.flatMap((token) => [...bytesOf(token)]));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
}

// Groups tokens into clusters {text, first, count}, so that no grapheme is split: 👍🏽 is one, of several tokens.
// A grapheme goes with the token in which it starts, and a token that starts none joins the cluster before it.
export function clustersOf(tokens) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const owners = []; // for each UTF-16 unit of the text, the token in which its character starts
  let text = "";
  let unfinishedSince = null; // the token that began a character which is not yet whole
  tokens.forEach((token, index) => {
    const bytes = bytesOf(token);
    for (const byte of bytes) {
      const decoded = decoder.decode(Uint8Array.of(byte), { stream: true });
      unfinishedSince ??= index;
      text += decoded;
      while (owners.length < text.length) owners.push(unfinishedSince);
      if (decoded) unfinishedSince = null;
    }
  });
  text += decoder.decode();
  while (owners.length < text.length) owners.push(unfinishedSince);

  const pieces = tokens.map(() => "");
  for (const { segment, index } of segmenter.segment(text)) pieces[owners[index]] += segment;
  const clusters = [];
  pieces.forEach((piece, index) => {
    if (piece || !index || tokens[index].isEnd) clusters.push({ text: piece, first: index, count: 1 });
    else clusters.at(-1).count += 1;
  });
  return clusters;
}

// A token's name with every character visible.
export function label(name) {
  const escaped = JSON.stringify(name)
    .slice(1, -1)
    .replace(/\\(["\\])/g, "$1");
  const visible = escaped.replace(
    /\p{Cf}|\ufe0f/gu,
    (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`,
  );
  return PART_OF_A_CHARACTER.exec(name)?.[1] ?? visible.replaceAll(" ", "␣");
}

export function percent(probability) {
  return probability < 0.0001 ? "<0.01%" : `${(100 * probability).toFixed(probability < 0.01 ? 2 : 1)}%`;
}

export function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function surprisal(logprob) {
  return -logprob / Math.LN2; // in bits
}

export function perplexity(tokens) {
  const scored = tokens.filter(({ logprob }) => logprob !== null);
  return Math.exp(-scored.reduce((sum, { logprob }) => sum + logprob, 0) / scored.length);
}
