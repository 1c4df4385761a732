// Shows the HTML that the kernel renders, and sends it what the user does. No value is ever synchronised back.

const isTyping = (input) => input.type === "text" && input.value !== input.defaultValue;

// Makes `node` like `model` in place, so that focus, a drag, half-typed text and open notes survive.
function patch(node, model) {
  if (node.nodeName !== model.nodeName || node.dataset?.name !== model.dataset?.name) {
    return node.replaceWith(model);
  }
  if (!node.attributes) {
    if (node.nodeValue !== model.nodeValue) node.nodeValue = model.nodeValue;
    return;
  }
  const inUse = node.matches("input") && (isTyping(node) || node.matches("[type=range]:active"));
  const { value, checked } = model;
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    if (name === "open" || name === "src") continue;
    if (!model.hasAttribute(name)) node.removeAttribute(name);
    else if (node.getAttribute(name) !== model.getAttribute(name)) node.setAttribute(name, model.getAttribute(name));
  }
  patchChildren(node, model);
  if (node.matches("input, select, textarea") && !inUse && node.value !== value) node.value = value;
  if (node.type === "checkbox") node.checked = checked;
}

function patchChildren(node, model) {
  const old = [...node.childNodes], wanted = [...model.childNodes];
  wanted.forEach((child, i) => (old[i] ? patch(old[i], child) : node.append(child)));
  old.slice(wanted.length).forEach((child) => child.remove());
}

// The comment of a grid's export is longer than its box, which is to show the code.
function scrollToCode(text) {
  const comments = text.value.split("\n").findIndex((line) => !line.startsWith("#"));
  text.scrollTop = comments * parseFloat(getComputedStyle(text).lineHeight);
}

function render({ model, el }) {
  const one = (selector) => el.querySelector(selector), all = (selector) => [...el.querySelectorAll(selector)];
  // The last event that the kernel has yet to answer, and a slider's position that waits for that answer.
  let awaited = "", held = null;
  // Whether an unanswered event may change the measurement, or only the export.
  let remeasures = false, reexports = false;
  let shownExport = "";

  // The page is outdated from the first keystroke, however busy the kernel is.
  function markOutdated() {
    const typed = all("input[data-changes]").filter(isTyping).map((input) => input.dataset.changes);
    const results = remeasures || typed.includes("results"), exported = results || reexports || typed.length > 0;
    el.classList.toggle("us-outdated", results);
    el.classList.toggle("us-awaited", awaited !== "");
    const text = one("textarea");
    if (!text) return;
    text.value = exported ? "" : text.defaultValue;
    if (text.value !== shownExport) scrollToCode(text);
    shownExport = text.value;
    for (const button of all("[data-needs-export]")) button.disabled = !text.value;
  }

  function post(message) {
    awaited = String(Math.random());
    model.send({ ...message, event: awaited });
  }

  function send(control, value) {
    const message = { name: control.dataset.name, value, cell: one(".us-panel").dataset.cell };
    const waits = control.type === "range" && awaited;
    if (held && !(waits && held.name === message.name)) post(held);
    held = waits ? message : null;
    if (!waits) post(message);
    remeasures ||= control.dataset.changes === "results";
    reexports ||= control.dataset.changes === "export";
    markOutdated();
  }

  function commit(input) {
    if (isTyping(input)) send(input, (input.defaultValue = input.value));
  }

  function showPictures() {
    for (const image of all("img")) {
      const [key, url] = model.get(`_${image.dataset.name}`);
      image.classList.toggle("us-late", key !== image.dataset.key);
      if (key === image.dataset.key && image.getAttribute("src") !== url) image.src = url;
    }
  }

  function showProgress() {
    const [text, share] = model.get("_progress"), bar = one("progress");
    if (!bar) return;
    bar.value = share ?? 0;
    bar.nextElementSibling.textContent = text;
  }

  function showPage() {
    const page = Object.assign(document.createElement("template"), { innerHTML: model.get("_page").trim() });
    const { event, busy } = page.content.firstChild.dataset;
    if (awaited && event !== awaited) return;
    awaited = "";
    // JupyterLab would take an arrow key, or a letter typed into a list, as a command on cells.
    for (const control of page.content.querySelectorAll("input:not([type=text]), select, button, textarea, summary")) {
      control.dataset.lmSuppressShortcuts = "true";
    }
    // Results come and go, which must not move what is below the panel.
    el.style.minHeight = busy ? `${el.offsetHeight}px` : "";
    patchChildren(el, page.content);
    if (held) post(held);
    else remeasures = reexports = false;
    held = null;
    markOutdated();
    showPictures();
    showProgress();
  }

  function copy(button) {
    const text = one("textarea");
    text.select();
    // Unlike navigator.clipboard, this works on a server without HTTPS.
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  el.addEventListener("input", ({ target }) => {
    if (target.type !== "range") return markOutdated();
    const text = target.value === target.min ? "0" : String(Number((10 ** target.value).toPrecision(2)));
    const box = target.nextElementSibling;
    box.value = box.defaultValue = text;
    send(target, text);
  });
  // JupyterLab keeps Enter from firing a change event.
  el.addEventListener("keydown", ({ target, key }) => key === "Enter" && commit(target));
  el.addEventListener("focusout", ({ target }) => commit(target));
  el.addEventListener("change", ({ target }) => {
    if (target.type === "range" || target.type === "text") return commit(target);
    const group = target.closest("fieldset");
    if (group) send(group, [...group.querySelectorAll(":checked")].map((box) => box.value));
    else send(target, target.type === "checkbox" ? target.checked : target.value);
  });
  el.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button?.dataset.name === "copy") copy(button);
    else if (button) send(button, button.value);
  });

  el.classList.add("ulpscope", "tex2jax_ignore", "mathjax_ignore");
  model.on("change:_page", showPage);
  model.on("change:_progress", showProgress);
  model.on("change:_gaps", showPictures);
  model.on("change:_errors", showPictures);
  showPage();
}

export default { render };
