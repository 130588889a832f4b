// Draws the panel for the picked token: its alternatives, or what went on inside the model.

import { $, all, element, renderList, renderRanking, setText } from "./dom.js";
import { field, history, inspection, isFromThisModel, state, tokenAt } from "./state.js";
import { holds, layout } from "./text.js";
import { label, percent, surprisal } from "./tokens.js";

const MOST_ATTENDED = 4;

// The chosen entry of `list`, or all of them for "".
function chosen(list, name) {
  return field(name) in list ? [list[field(name)]] : list;
}

// The picked token's attention, averaged over the chosen layers and heads; null unless Inside shows it.
export function attentionShares() {
  const attention = inspection()?.result?.attention;
  if (!attention) return null;
  const heads = chosen(attention, "layer").flatMap((layer) => chosen(layer, "head"));
  return heads[0].map((_, index) => heads.reduce((total, head) => total + head[index], 0) / heads.length);
}

export function renderPanel(shares) {
  const token = tokenAt(state.picked);
  const { text } = history();
  // Where a template or a conversation made the prompt, its tokens are not the user's to change.
  const canChoose =
    Boolean(token) && isFromThisModel(text) && (state.picked >= text.promptIds.length || text.lead !== null);
  document.body.classList.toggle("picking", Boolean(token));
  document.body.dataset.shows = state.panel;
  for (const button of all("[data-panel]"))
    button.setAttribute("aria-pressed", button.dataset.panel === state.panel);

  $("picked").hidden = $("close").hidden = !token;
  if (token) {
    const odds =
      token.logprob === null
        ? []
        : [percent(Math.exp(token.logprob)), `${surprisal(token.logprob).toFixed(1)} bits`];
    setText($("picked-name"), label(token.name));
    setText($("picked-facts"), [`id ${token.id}`, ...odds].join(" · "));
  }
  renderParts();
  setText($("panel-note"), note(token, canChoose));

  const alternatives = state.panel === "alternatives" ? (token?.alternatives ?? []) : [];
  const rows = alternatives.map(([id, name, logprob]) => {
    const share = Math.exp(logprob);
    return {
      name: label(name),
      value: percent(share),
      share,
      isChosen: id === token.id,
      isEnabled: canChoose,
    };
  });
  renderRanking($("alternatives"), rows, "button");
  $("inside").hidden = !shares;
  if (shares) renderInside(inspection().result, shares, token);
}

function note(token, canChoose) {
  if (state.panel === "alternatives") {
    if (!token) return "Pick a token to see what else could have stood there.";
    if (!token.alternatives.length) return "Nothing comes before the first token, so nothing predicts it.";
    return canChoose ? "Choose one to go on from there." : "";
  }
  if (!token) return "Pick a token to see where it looks, and what each layer predicts.";
  if (!isFromThisModel(history().text)) return "Another model made this text.";
  if (state.picked >= state.model.context_length)
    return "Inside shows only the tokens that fit the model's window.";
  return inspection() ? (inspection().error ?? "") : "Looking inside…";
}

// A grapheme of several tokens is one patch of the text, so its tokens are picked here.
function renderParts() {
  const { first, count } = layout().clusters.find((cluster) => holds(cluster, state.picked)) ?? { count: 0 };
  const indices = count > 1 ? Array.from({ length: count }, (_, offset) => first + offset) : [];
  const parts = indices.map((index) => ({
    index,
    name: label(tokenAt(index).name),
    isPicked: index === state.picked,
  }));
  renderList(
    $("parts"),
    parts,
    () => element("button", "small name"),
    (button, { index, name, isPicked }) => {
      setText(button, name);
      button.dataset.index = index;
      button.setAttribute("aria-pressed", isPicked);
    },
  );
}

function renderInside({ attention, lens }, shares, token) {
  for (const [name, { length }] of [
    ["layer", attention],
    ["head", attention[0]],
  ]) {
    const select = document.querySelector(`select[name=${name}]`);
    const values = ["", ...Array.from({ length }, (_, index) => String(index))];
    renderList(
      select,
      values,
      () => element("option"),
      (option, value) => Object.assign(option, { value, text: value || "all" }),
    );
    select.value = values.includes(field(name)) ? field(name) : "";
  }

  const most = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, MOST_ATTENDED);
  const named = most.map((index) => [label(tokenAt(index)?.name ?? "…"), percent(shares[index])]);
  renderList(
    $("attended"),
    named,
    () => element("span"),
    (span, [name, share]) => {
      span.replaceChildren(element("span", "name", name), ` ${share} `);
    },
  );

  const nextId = tokenAt(state.picked + 1)?.id;
  const rows = lens.map((predictions, depth) => {
    const layer = depth - 1; // the first row is the embeddings
    const isLayerChosen = [String(layer), ""].includes(field("layer"));
    const heads = (attention[layer] ?? []).map((head, index) => ({
      strength: Math.round(100 * (1 - head[0])),
      isChosen:
        isLayerChosen &&
        [String(index), ""].includes(field("head")) &&
        Boolean(field("layer") || field("head")),
    }));
    const guesses = [
      [predictions.at(-2), token?.id],
      [predictions.at(-1), nextId],
    ];
    return {
      layer,
      heads,
      guesses: guesses.map(([guess, actual]) => guess && { ...guess, isRight: guess.id === actual }),
    };
  });
  renderList($("layers").tBodies[0], rows, () => element("tr"), fillLayer);
}

function fillLayer(row, { layer, heads, guesses }) {
  const title = Object.assign(element("th", "", layer < 0 ? "in" : String(layer)), { scope: "row" });
  title.title = layer < 0 ? "The embeddings, before any layer" : `Layer ${layer}`;
  const squares = element("div", "heads");
  heads.forEach(({ strength, isChosen }, head) => {
    const square = squares.appendChild(element("span", isChosen ? "head chosen" : "head"));
    square.title = `Layer ${layer}, head ${head}`;
    square.style.setProperty("--strength", `${strength}%`);
    Object.assign(square.dataset, { layer, head });
  });
  const cells = guesses.map((guess) => {
    const cell = element("td", guess?.isRight ? "guess right" : "guess");
    if (!guess) return cell;
    cell
      .appendChild(element("div"))
      .append(
        element("span", "name", label(guess.token)),
        element("span", "share", percent(guess.probability)),
      );
    cell.title = label(guess.token);
    cell.style.setProperty("--share", `${100 * guess.probability}%`);
    return cell;
  });
  const squaresCell = element("td");
  squaresCell.append(squares);
  row.replaceChildren(title, squaresCell, ...cells);
}
