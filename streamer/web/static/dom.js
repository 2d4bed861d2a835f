// Building and updating the document. Strings become text nodes; nothing is parsed as markup.

const DRAWN = ["path", "text", "circle", "title"];

export const $ = (selector) => document.querySelector(selector);

export function element(name, attributes, ...children) {
  const made = DRAWN.includes(name)
    ? document.createElementNS($("#chart").namespaceURI, name)
    : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

// Give the element these children. Nodes are changed in place, so that a refresh disturbs neither
// a selection of text nor a click. The focus follows its `data-key` when rows change places.
export function fill(selector, children) {
  const parent = $(selector);
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  patchChildren(parent, children.map((child) => (child instanceof Node ? child : new Text(child))));
  if (!key || document.activeElement.dataset.key === key) return;
  const keyed = [...parent.querySelectorAll("[data-key]")];
  const successor = keyed.find((each) => each.dataset.key === key) ?? keyed[0];
  if (successor?.dataset.key === key || !parent.contains(document.activeElement)) {
    successor?.focus({preventScroll: true});
  }
}

function patchChildren(parent, children) {
  children.forEach((child, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) patch(old, child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patch(old, wanted) {
  if (old instanceof Text) {
    old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a `details` is open is the reader's choice.
    if (!wanted.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const {name, value} of wanted.attributes) old.setAttribute(name, value);
  patchChildren(old, [...wanted.childNodes]);
}

export const write = (selector, text) => fill(selector, text ? [text] : []);

// The note under a part of the page, which is also where that part's own failure shows.
export function note(selector, text, isError = false) {
  write(selector, text);
  $(selector).classList.toggle("error", isError);
}

export function tag(name, text = name.replaceAll("_", " ")) {
  return element("span", {class: `tag ${name}`}, text);
}

// A list of [name, value] pairs, without those that have no value.
export function facts(selector, pairs) {
  const entry = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  fill(selector, pairs.filter(([, value]) => value).map(entry));
}

// A column is [heading, class, the function that gives an item's cell]. No items, no table.
export function table(selector, columns, items, rowAttributes = () => ({})) {
  const headings = columns.map(([name, kind]) => element("th", {class: kind, scope: "col"}, name));
  const row = (item) => {
    const cells = columns.map(([name, kind, cell]) =>
      element("td", {class: kind, "data-label": name}, ...[cell(item)].flat()));
    return element("tr", rowAttributes(item), ...cells);
  };
  const head = element("thead", {}, element("tr", {}, ...headings));
  fill(selector, items.length ? [head, element("tbody", {}, ...items.map(row))] : []);
}

// `disabled` would drop the keyboard's focus from a button that has just been pressed.
export const enable = (selector, enabled) => $(selector).setAttribute("aria-disabled", !enabled);
