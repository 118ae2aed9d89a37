// The data, and helpers for the DOM.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const value = (row, metric) => row.values[metric]?.[0];
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const compareTexts = (a, b) => (isNaN(a - b) ? naturally(a, b) : a - b);
const unique = (items) => [...new Set(items)];
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const pageWidth = () => document.querySelector("nav").clientWidth;
const isNarrow = () => innerWidth <= 640;
const isOver = (row, limit) => limit != null && row.held > limit.bytes;

function element(tag, text, className) {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className: className ?? "" });
}

function holding(parent, ...children) {
  parent.append(...children);
  return parent;
}

function copyable(block) {
  const button = element("button", "Copy");
  button.onclick = () => {
    // Unlike navigator.clipboard, this works over plain HTTP and in the frame where MLflow shows the page.
    getSelection().selectAllChildren(block);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return holding(element("div", "", "copyable"), block, button);
}
