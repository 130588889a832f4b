// Draws the text: tokens coloured by surprisal or, with Inside open, by the picked token's attention.

import { $, element, renderList, setText } from "./dom.js";
import { field, history, state, wantsPromptTokens } from "./state.js";
import { clustersOf, label, percent, surprisal } from "./tokens.js";

const BITS_AT_FULL_COLOUR = 10; // about one chance in a thousand
const ARCS = 6;
const LEAST_SHARE_FOR_ARC = 0.02;

let memo = { prompt: null, tokens: null };

// The tokens that are shown as such, their clusters, and the index of the first among all the text's tokens.
export function layout() {
  const { text } = history();
  if (!text) return { shown: [], clusters: [], start: 0 };
  const prompt = wantsPromptTokens() ? text.promptTokens : null;
  if (memo.prompt !== prompt || memo.tokens !== text.tokens) {
    const shown = [...(prompt ?? []), ...text.tokens];
    const start = prompt ? 0 : text.promptIds.length;
    const clusters = clustersOf(shown).map((cluster) => ({ ...cluster, first: start + cluster.first }));
    memo = { prompt, tokens: text.tokens, shown, clusters, start };
  }
  return memo;
}

export function holds({ first, count }, index) {
  return index !== null && first <= index && index < first + count;
}

export function spanOf(index) {
  return $("output").querySelectorAll(".token")[
    layout().clusters.findIndex((cluster) => holds(cluster, index))
  ];
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// `attention` is the picked token's share for each token up to itself, or null.
export function renderText(attention) {
  const { text } = history();
  const { shown, clusters, start } = layout();
  const shares = clusters.map(({ first, count }) => attention && sum(attention.slice(first, first + count)));
  // Most heads rest on the first token (an attention sink), which would leave all the others pale.
  const fullShare = Math.max(0.02, ...shares.slice(start ? 0 : 1));
  const tabStop = Math.max(
    0,
    clusters.findIndex((cluster) => holds(cluster, state.picked)),
  );

  const items = clusters.map((cluster, place) => {
    const tokens = shown.slice(cluster.first - start, cluster.first - start + cluster.count);
    const logprob = tokens[0].logprob === null ? null : sum(tokens.map((token) => token.logprob));
    const isPrompt = cluster.first < text.promptIds.length;
    const classes = {
      token: true,
      picked: holds(cluster, state.picked),
      end: tokens[0].isEnd,
      word: /^ \S/.test(cluster.text),
      line: cluster.text.includes("\n"),
      "first-generated": !start && cluster.first === text.promptIds.length,
      unscored: !attention && (logprob === null || (isPrompt && !field("scoresPrompt"))),
      later: attention && cluster.first >= attention.length,
    };
    const probability = logprob === null ? "" : percent(Math.exp(logprob));
    const title = attention ? `${percent(shares[place])} of the attention` : probability;
    const strength = attention ? shares[place] / fullShare : surprisal(logprob) / BITS_AT_FULL_COLOUR;
    return {
      text: cluster.text,
      className: Object.keys(classes)
        .filter((name) => classes[name])
        .join(" "),
      name: tokens[0].isEnd ? "end of text" : cluster.text.trim() || label(tokens[0].name),
      title,
      strength: Math.round(100 * Math.min(1, strength)),
      first: cluster.first,
      ids: tokens.map(({ id }) => id).join(" "),
      tabIndex: place === tabStop ? 0 : -1,
    };
  });

  if (!$("output").firstChild) $("output").append(element("span", "lead"), element("span", "tokens"));
  setText($("output").firstChild, start ? (text.lead ?? "") : "");
  renderList($("output").lastChild, items, () => element("span"), fillToken);
  $("sheet").classList.toggle("attention", Boolean(attention));
  $("sheet").classList.toggle("with-ids", Boolean(field("showsIds")));
  $("sheet").classList.toggle("empty", !text);
  renderArcs(attention ? shares : [], tabStop);
}

function fillToken(span, { text, className, name, title, strength, first, ids, tabIndex }) {
  setText(span, text);
  Object.assign(span, { className, title, tabIndex });
  Object.assign(span.dataset, { first, ids });
  span.setAttribute("role", "button");
  span.setAttribute("aria-label", title ? `${name}, ${title}` : name);
  span.style.setProperty("--strength", `${strength}%`);
}

// A curve from the picked token to each of those that it attends to most, as wide as its share.
function renderArcs(shares, origin) {
  const spans = $("output").lastChild.children;
  const frame = shares.length && $("arcs").getBoundingClientRect();
  const edgesOf = (place) => {
    const { left, top, bottom, width } = spans[place].getClientRects()[0];
    return { x: left + width / 2 - frame.left, top: top - frame.top, bottom: bottom - frame.top };
  };
  const arcs = [...shares.keys()]
    .filter((place) => place < origin && shares[place] >= LEAST_SHARE_FOR_ARC)
    .sort((a, b) => shares[b] - shares[a])
    .slice(0, ARCS)
    .map((place) => ({ path: curve(edgesOf(origin), edgesOf(place)), width: 1.5 + 6 * shares[place] }));
  const create = () => document.createElementNS($("arcs").namespaceURI, "path");
  renderList($("arcs"), arcs, create, (node, { path, width }) => {
    node.setAttribute("d", path);
    node.setAttribute("stroke-width", width);
  });
}

// An arch to a token on the same line, or an S up to one on an earlier line.
function curve(from, to) {
  const isAbove = to.bottom < from.top;
  const rise = Math.min(26, 12 + Math.abs(to.x - from.x) / 10);
  const bend = isAbove ? (from.top + to.bottom) / 2 : from.top - rise;
  return `M${from.x},${from.top} C${from.x},${bend} ${to.x},${bend} ${to.x},${isAbove ? to.bottom : to.top}`;
}
