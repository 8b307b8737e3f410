"use strict";
// What the whole page does: enlarging figures, fitting figures and tables to a narrow window, and copying commands.

const $ = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const PHONE = matchMedia("(max-width: 860px)");
const PANEL_SCALE = 0.8; // CSS pixels for each of a picture's, at which its smallest text is 11 px

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A picture's panels, cut out so that they can flow one below another.
function stack(figure) {
  const image = figure.querySelector("img"), boxes = JSON.parse(figure.dataset.panels);
  if (!PHONE.matches || !boxes.length || figure.querySelector(".stacked")) return;
  const panels = boxes.flatMap(([left, top, width, height, row], i) => {
    const canvas = element("canvas", { width, height, style: `width: ${PANEL_SCALE * width}px` });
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

function zoom(closer) {
  $("enlarged").classList.toggle("closer", closer);
  $("zoom").textContent = closer ? "Fit the window" : "Zoom in";
  $("enlarged").scrollTo(0, 0);
}

for (const button of all(".enlarge")) {
  button.onclick = () => {
    const { src, alt } = button.querySelector("img");
    Object.assign($("enlarged").querySelector("img"), { src, alt });
    $("enlarged").showModal();
    zoom(false);
  };
}
$("enlarged").onclick = ({ target }) => (target === $("zoom") ? zoom(!$("enlarged").matches(".closer")) : $("enlarged").close());

for (const button of all(".copy")) {
  button.onclick = async () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
