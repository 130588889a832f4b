import * as api from "./api.js";
import { TokenView, element, label, percent, tokensOf } from "./tokens.js";

const ALTERNATIVES = 8;
const $ = (id) => document.getElementById(id);
const FIRST_NOTE = $("choices-note").textContent;

let task = "text";
let text = null; // what is shown: {echo, promptIds, tokens}
let running = null; // the AbortController of the request under way
const earlier = []; // what Undo goes back to

const view = new TokenView($("tokens"), showAlternatives, () => $("ranking").querySelector("button")?.focus());

function show(next) {
  text = next;
  $("echo").textContent = text.echo;
  view.show(text.tokens);
}

function replace(next) {
  if (text?.tokens.length) earlier.push(text);
  show(next);
}

function rankingRow(tag, name, probability, isChosen) {
  const row = element(tag, isChosen ? "rank chosen" : "rank");
  row.append(element("span", "name", name), element("span", "share", percent(probability)));
  row.style.setProperty("--share", `${100 * probability}%`);
  if (isChosen) row.setAttribute("aria-current", "true");
  const item = element("li", "");
  item.append(row);
  return item;
}

function showAlternatives(index) {
  const token = text?.tokens[index];
  $("choices-note").textContent = token ? "Choose one to go on from there." : FIRST_NOTE;
  const rows = (token?.alternatives ?? []).map((other) => {
    const item = rankingRow("button", label(other.name), Math.exp(other.logprob), other.id === token.id);
    item.firstChild.addEventListener("click", () => {
      if (goOn([...text.tokens.slice(0, index), { ...token, ...other }])) view.focus(index);
    });
    return item;
  });
  $("ranking").replaceChildren(...rows);
}

function updateButtons() {
  const focused = document.activeElement;
  $("stop").disabled = !running;
  $("more").disabled = !text?.tokens.length;
  $("undo").disabled = !earlier.length;
  if (focused.disabled) $("generate").focus();
}

// One request at a time: a new one ends the last.
async function run(work) {
  running?.abort();
  const own = (running = new AbortController());
  $("error").textContent = "";
  $("status").textContent = "Working…";
  updateButtons();
  const status = await work(own.signal).catch((error) => {
    if (own.signal.aborted) return "Stopped.";
    report(error);
    return "";
  });
  if (running !== own) return;
  running = null;
  $("status").textContent = status;
  updateButtons();
}

function report(error) {
  if (error.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    $("error").textContent = $("key").value && "That is not this server's key.";
  } else {
    $("error").textContent = error.message;
  }
}

function generate(fields) {
  const settings = [...new FormData($("request"))].filter(([, value]) => value !== "");
  const body = {
    ...Object.fromEntries(settings.map(([name, value]) => [name, Number(value)])),
    ...fields,
    logprobs: ALTERNATIVES,
    return_token_ids: true,
  };
  return run(async (signal) => {
    const [started, before] = [performance.now(), text.tokens.length];
    let ending = "";
    for await (const choice of api.complete(body, signal)) {
      signal.throwIfAborted();
      const tokens = tokensOf(choice.logprobs);
      text.promptIds ??= choice.prompt_token_ids;
      text.tokens.push(...tokens);
      view.append(tokens);
      if (choice.finish_reason === "stop") ending = " The model ended the text.";
    }
    const [count, seconds] = [text.tokens.length - before, (performance.now() - started) / 1000];
    return `${count} ${count === 1 ? "token" : "tokens"} in ${seconds.toFixed(2)} s.${ending}`;
  });
}

// By id, because the same text can be tokenised in other ways.
function goOn(tokens) {
  if (!$("request").reportValidity()) return false;
  replace({ ...text, tokens });
  generate({ prompt: [...text.promptIds, ...tokens.map(({ id }) => id)], truncate: true });
  return true;
}

function classify(input) {
  return run(async (signal) => {
    $("ranking").replaceChildren();
    const { label: best, probabilities } = await api.classify(input, signal);
    const ranked = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
    $("ranking").replaceChildren(...ranked.map(([name, share]) => rankingRow("div", name, share, name === best)));
    return `Labelled ${best}.`;
  });
}

async function connect() {
  const model = await api.model();
  task = document.body.dataset.task = model.task;
  $("model").textContent = `${model.id} · ${model.context_length.toLocaleString("en")}-token window`;
  $("error").textContent = "";
  $("unlock").hidden = true;
  $("generate").disabled = false;
  $("instruct").hidden = task !== "instruct";
  if (task !== "text") {
    $("prompt-label").textContent = task === "instruct" ? "Instruction" : "Text";
    if ($("prompt").value === $("prompt").defaultValue) $("prompt").value = "";
  }
  if (task === "classify") {
    $("generate").textContent = "Classify";
    $("choices-title").textContent = "Labels";
  }
  $("prompt").focus();
}

$("request").addEventListener("submit", (event) => {
  event.preventDefault();
  const prompt = $("prompt").value;
  if (task === "classify") return classify(prompt);
  const isInstruction = task === "instruct" && !$("raw").checked;
  replace({ echo: isInstruction ? "" : prompt, promptIds: null, tokens: [] });
  generate(isInstruction ? { prompt, input: $("input").value } : { prompt, raw: true });
});
$("request").addEventListener("invalid", () => ($("sampling").open = true), true);
$("stop").addEventListener("click", () => running?.abort());
$("more").addEventListener("click", () => goOn([...text.tokens]));
$("undo").addEventListener("click", () => {
  running?.abort();
  show(earlier.pop());
  $("status").textContent = "";
  updateButtons();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  api.useKey($("key").value);
  connect().catch(report);
});
$("ranking").addEventListener("keydown", (event) => {
  const item = event.target.closest("li");
  if (event.key === "ArrowDown") item.nextSibling?.firstChild.focus();
  else if (event.key === "ArrowUp") item.previousSibling?.firstChild.focus();
  else if (event.key === "Escape") view.focus(view.picked);
  else return;
  event.preventDefault();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.defaultPrevented) running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("generate").click();
});

$("sampling").open = matchMedia("(min-width: 46rem)").matches;
connect().catch(report);
