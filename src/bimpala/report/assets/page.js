"use strict";
// What the whole page does: enlarging figures, fitting figures and tables to a narrow window, and copying commands.

const $ = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const PHONE = matchMedia("screen and (max-width: 860px)"); // not paper: a page that changes as it prints is cut short
const PANEL_SCALE = 0.8; // CSS pixels for each of a picture's, at which its smallest text is 11 px
const LEAST_SCALE = 0.6; // a panel that would have to be smaller scrolls sideways

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A picture's panels, cut out so that they can flow one below another.
function stack(figure) {
  const image = figure.querySelector("img"), boxes = JSON.parse(figure.dataset.panels);
  if (!PHONE.matches || figure.querySelector(".stacked")) return;
  if (!boxes.length) boxes.push([0, 0, image.naturalWidth, image.naturalHeight, 0]);
  const panels = boxes.flatMap(([left, top, width, height, row], i) => {
    const canvas = element("canvas", { width, height, style: `width: ${PANEL_SCALE * width}px; min-width: ${LEAST_SCALE * width}px` });
    canvas.getContext("2d").drawImage(image, -left, -top);
    return i && row !== boxes[i - 1][4] ? [element("hr"), canvas] : [canvas];
  });
  image.before(element("span", { className: "stacked" }, ...panels));
}

addEventListener("load", () => all(".plot").forEach(stack));
PHONE.onchange = () => all(".plot").forEach(stack);

// A table that is wider than its place becomes a list, in which each number stands beside its column's name.
const tableFitter = new ResizeObserver((entries) => {
  requestAnimationFrame(() => {
    for (const { target } of entries) {
      target.classList.remove("listed");
      target.classList.toggle("listed", target.scrollWidth > target.clientWidth);
    }
  });
});
for (const table of all(".table")) tableFitter.observe(table);

// An enlarged figure fills the window's width, within one and two times its own size. What does not fit scrolls.
for (const button of all(".enlarge")) {
  button.onclick = () => {
    const { src, alt, naturalWidth } = button.querySelector("img");
    const style = `width: clamp(${naturalWidth}px, 100%, ${2 * naturalWidth}px)`;
    Object.assign($("enlarged").querySelector("img"), { src, alt, style });
    $("enlarged").showModal();
    $("enlarged").scrollTo(0, 0);
  };
}
$("enlarged").onclick = () => $("enlarged").close();

// A command breaks into lines only before a flag, so that each flag stays with its value.
function writeCommand(code, text) {
  const pieces = text.split(/ (?=--)/).map((piece) => element("span", {}, piece));
  code.replaceChildren(...pieces.flatMap((piece, i) => (i ? [" ", piece] : [piece])));
}
for (const code of all(".command code")) writeCommand(code, code.textContent);

for (const button of all(".copy")) {
  button.onclick = async () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
