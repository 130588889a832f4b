// Writing to the page. Text is only ever set as `textContent`, so a model's output stays text.
// Each helper leaves alone what is already right, so focus, a selection and the scroll position survive a render.

export const $ = (id) => document.getElementById(id);
export const all = (selector) => [...document.querySelectorAll(selector)];

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Unlike `disabled`, this keeps the focus where it is.
export function setEnabled(button, isEnabled) {
  button.setAttribute("aria-disabled", String(!isEnabled));
}

const rendered = new WeakMap();

// Gives `parent` a child for each item. `create()` makes one, and `fill(child, item)` runs where its item has changed.
export function renderList(parent, items, create, fill) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  const children = [...parent.children];
  items.forEach((item, index) => {
    const child = children[index] ?? parent.appendChild(create());
    const signature = JSON.stringify(item);
    if (rendered.get(child) !== signature) fill(child, item);
    rendered.set(child, signature);
  });
}

// Rows {name, value, share, isChosen, isEnabled} with a bar behind each; `tag` is "button" if they can be chosen.
export function renderRanking(list, rows, tag) {
  const create = () => {
    const item = element("li");
    item.appendChild(element(tag, "rank")).append(element("span", "name"), element("span", "share"));
    return item;
  };
  renderList(list, rows, create, ({ firstChild: row }, { name, value, share, isChosen, isEnabled }) => {
    setText(row.firstChild, name);
    setText(row.lastChild, value);
    row.style.setProperty("--share", `${100 * share}%`);
    row.classList.toggle("chosen", isChosen);
    row.setAttribute("aria-current", String(isChosen));
    if (tag === "button") setEnabled(row, isEnabled);
  });
}
