// Draws the whole page from the state. It runs after every change, and changes no state itself.

import { $, all, element, renderList, renderRanking, setEnabled, setText } from "./dom.js";
import { attentionShares, renderPanel } from "./panel.js";
import { field, history, isFromThisModel, state } from "./state.js";
import { layout, renderText } from "./text.js";
import { percent, perplexity, plural } from "./tokens.js";

export function render() {
  const shares = attentionShares();
  renderFrame();
  renderForm();
  renderToolbar();
  renderConversation();
  renderPanel(shares);
  renderText(shares);
  renderFacts(shares);
  renderLabels();
}

function renderFrame() {
  const { model, mode, connection } = state;
  const about = model ? [model.id, `${model.context_length.toLocaleString("en")}-token window`] : [];
  setText($("model"), [...about, ...(connection === "lost" ? ["not connected"] : [])].join(" · "));
  Object.assign(document.body.dataset, { connection, view: mode });
  $("unlock").hidden = connection !== "locked";
  $("modes").hidden = !model?.has_chat_template;
  for (const button of all("[data-mode]")) button.setAttribute("aria-pressed", button.dataset.mode === mode);
  for (const part of all("[data-for]")) part.hidden = !part.dataset.for.split(" ").includes(mode);
  // A conversation stands above its message box.
  const successor = mode === "chat" ? $("request") : $("labels");
  if ($("results").nextElementSibling !== successor) successor.before($("results"));
}

function renderForm() {
  const isInstruct = state.model?.task === "instruct" && state.mode === "complete";
  $("instruct").hidden = !isInstruct;
  setText(
    $("prompt-label"),
    state.mode === "classify" ? "Text" : isInstruct && !field("raw") ? "Instruction" : "Prompt",
  );
  $("request").elements.max_tokens.max = state.model?.max_tokens ?? "";
  for (const control of all("input[name], textarea[name]")) {
    if (control.type === "checkbox") control.checked = Boolean(field(control.name));
    else if (control.value !== field(control.name)) control.value = field(control.name);
  }
  const given = all("fieldset input").filter(({ value }) => value !== "");
  setText(
    $("digest"),
    given.map(({ labels, value }) => `${labels[0].textContent.trim().toLowerCase()} ${value}`).join(" · "),
  );
}

function renderToolbar() {
  const { text, past, future } = history();
  setText($("generate"), { complete: "Generate", chat: "Send", classify: "Classify" }[state.mode]);
  const canAsk = !["connecting", "locked"].includes(state.connection);
  setEnabled($("generate"), canAsk);
  setEnabled($("score"), canAsk);
  setEnabled($("stop"), state.isRunning);
  setEnabled($("more"), canAsk && isFromThisModel(text) && !text.isEnded);
  setEnabled($("new-chat"), text);
  setEnabled($("copy"), text);
  setEnabled($("undo"), past.length);
  setEnabled($("redo"), future.length);
  $("redo").hidden = !future.length && document.activeElement !== $("redo");
  setText($("status"), state.status);
  setText($("error"), state.error);
}

// What was asked, unless the text itself shows it.
function renderConversation() {
  const { text } = history();
  const { prompt, input, messages } = text?.lead === null && layout().start ? text.request : {};
  const asked =
    prompt === undefined ? [] : [{ role: "user", content: [prompt, input].filter(Boolean).join("\n") }];
  renderList(
    $("conversation"),
    messages ?? asked,
    () => element("li"),
    (item, { role, content }) => {
      item.className = role;
      const speaker = { system: "System: ", user: "You: ", assistant: "Model: " }[role];
      item.replaceChildren(
        element("span", "speaker", speaker),
        Object.assign(element("p", "", content), { dir: "auto" }),
      );
    },
  );
  setText($("text-title"), state.mode === "chat" ? "Conversation" : "Text");
}

function renderFacts(shares) {
  const { text } = history();
  setText($("legend-low"), shares ? "ignored" : "likely");
  setText($("legend-high"), shares ? "attended to" : "surprising");
  $("legend").className = shares ? "attention" : "";
  const scored = field("scoresPrompt") && text?.promptTokens?.length > 1 ? text.promptTokens : null;
  const figure = scored && perplexity(scored).toLocaleString("en", { maximumFractionDigits: 1 });
  setText(
    $("perplexity"),
    scored ? `Prompt: ${plural(scored.length, "token")}, perplexity ${figure} per token` : "",
  );
  $("seed").hidden = !text?.tokens.length;
  setText($("seed-value"), text ? `Seed ${text.seed}` : "");

  let note = "";
  if (text?.droppedTurns)
    note = `The model's window is full, so it did not read the oldest ${plural(text.droppedTurns, "turn")}.`;
  if (text && !isFromThisModel(text)) note = "Another model made this text, so this one cannot continue it.";
  setText($("note"), note);
}

function renderLabels() {
  const { prediction, model } = state;
  const isRegression = model?.problem_type === "regression";
  const ranked = Object.entries(prediction?.probabilities ?? {}).sort((a, b) => b[1] - a[1]);
  const rows = ranked.map(([name, score]) => {
    if (isRegression) return { name, value: score.toPrecision(4), share: 0, isChosen: false };
    return { name, value: percent(score), share: score, isChosen: prediction.labels.includes(name) };
  });
  renderRanking($("label-ranking"), rows, "div");
  const notes = [];
  if (prediction?.truncated)
    notes.push(
      `The text is longer than the model's window, so only its first ${plural(model.context_length, "token")} were read.`,
    );
  if (prediction && model.problem_type === "multi_label_classification")
    notes.push("Each label is judged by itself, so they need not add up to 100%.");
  setText($("labels-note"), notes.join(" "));
}
