"use strict";
// The episode viewer. It only shows numbers: all of them are computed in Python. Text goes in as text, never as HTML.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const RED = [194, 65, 12], BLUE = [29, 78, 216];
const STEP_MS = 250;
let timer = null;

const signed = (x, digits = 3) => (x < 0 ? "−" : "+") + String(Number(Math.abs(x).toPrecision(digits)));
const fixed = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(3);
const percent = (x, digits = 1) => `${(100 * x).toFixed(digits)}%`;
const tone = (x) => (x < 0 ? "negative" : "positive");

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function tile(picture, headline, className, lines) {
  return element("figure", {}, picture, element("figcaption", {}, element("b", { className }, headline), lines.join("\n")));
}

// A map of signed bytes over a pale frame. Cell i is centred on pixel first + stride × i.
function overlay(frame, encoded) {
  const cells = Int8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
  const side = Math.sqrt(cells.length), [first, stride] = data.centres[side], zoom = 2;
  const canvas = element("canvas", { width: 64 * zoom, height: 64 * zoom, className: "pixels" });
  const pen = canvas.getContext("2d");
  pen.scale(zoom, zoom);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(frame, 0, 0);
  for (const [mode, colour] of [["saturation", "black"], ["source-over", "rgba(255, 255, 255, 0.5)"]]) {
    pen.globalCompositeOperation = mode;
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 64, 64);
  }
  pen.translate(first + 0.5 - stride / 2, first + 0.5 - stride / 2);
  cells.forEach((level, i) => {
    pen.fillStyle = `rgba(${level < 0 ? BLUE : RED}, ${(0.8 * Math.abs(level)) / 127})`;
    pen.fillRect((i % side) * stride, Math.floor(i / side) * stride, stride, stride);
  });
  return canvas;
}

// Where a layer's inputs have no place in the frame: a bar for each that has a name.
function parts(encoded) {
  const bars = (data.inputs ?? []).slice(0, 16).map((name, i) => {
    const level = (atob(encoded).charCodeAt(i) << 24) >> 24;
    const style = `--share: ${percent(Math.abs(level) / 127)}; --bar: var(--${tone(level)})`;
    return element("div", { className: "part" }, name, element("i", { style }));
  });
  return element("div", {}, ...bars);
}

function showPolicy(episode, step, view) {
  $("probabilities").replaceChildren(
    ...data.actions.map(({ name, rows }, i) => {
      const bar = element("i", { style: `--share: ${percent(view.probabilities[i])}` });
      const className = rows.includes(episode.rows[step]) ? "chance taken" : "chance";
      return element("div", { className }, element("span", {}, name), bar, element("span", {}, percent(view.probabilities[i])));
    }),
  );
  $("value").value = view.value.toFixed(3);
  const values = episode.steps.map((decision) => data.views[data.decisions[decision].view].value);
  const low = Math.min(...values), high = Math.max(...values), range = high - low || 1;
  const x = (t) => (100 * t) / Math.max(values.length - 1, 1);
  const [line, marker] = $("values").children;
  line.setAttribute("points", values.map((value, t) => `${x(t)},${30 - (30 * (value - low)) / range}`).join(" "));
  for (const end of ["x1", "x2"]) marker.setAttribute(end, x(step));
  const taken = data.actions.find(({ rows }) => rows.includes(episode.rows[step]));
  $("outcome").textContent =
    `It chose ${taken.name}, for a reward of ${Number(episode.rewards[step].toPrecision(6))}. ` +
    `Over the episode the value lies between ${low.toFixed(2)} and ${high.toFixed(2)}, in the reward scale of training.`;
}

function showCarriers({ carriers }, frame) {
  const { indices, values, contributions, maps, rest, others, bias, logit, residual } = carriers;
  $("terms").replaceChildren(
    ...contributions.map((term, i) =>
      tile(data.placed ? overlay(frame, maps[i]) : parts(maps[i]), fixed(term), tone(term), [`eigenvector ${indices[i]}`, `λ = ${signed(values[i])}`]),
    ),
  );
  const shown = contributions.reduce((sum, term) => sum + term);
  $("sum").textContent =
    `These give ${fixed(shown)}, the other ${others} give ${fixed(rest)} and the bias ${fixed(bias)}. ` +
    `The network's own centred logit is ${fixed(logit)}, which is ${residual.toExponential(0)} from their sum.`;
}

function showFilters({ view }, frame) {
  const { values, limits, maps } = data.filters[$("site").value];
  $("activations").replaceChildren(
    ...values.map((value, i) =>
      tile(overlay(frame, maps[view][i]), `λ = ${signed(value)}`, "", [`filter ${i}, scale ±${signed(limits[i]).slice(1)}`]),
    ),
  );
}

function showTraining(episode, step, { training, action }) {
  for (const side of ["supporting", "opposing"]) {
    $(side).replaceChildren(
      ...training[side].map(([id, score]) => {
        const sample = data.samples[id], lines = [`at step ${id.toLocaleString("en")}`];
        if (sample.action) lines.unshift(`chose ${sample.action}`, `advantage ${signed(sample.advantage, 2)}`);
        const picture = element("img", { className: "pixels", src: sample.frame, alt: `A training frame of level ${sample.level}` });
        return tile(picture, signed(score), tone(score), lines);
      }),
    );
  }
  const { output, base, attributed, residual, shown } = training;
  $("account").textContent =
    `The logit (not centred) is ${fixed(output)}: a base of ${fixed(base)} and scores of ${fixed(attributed)}, ` +
    `with a relative residual of ${residual.toExponential(0)}. The frames shown hold ${percent(shown, 2)} of Σ|score|.`;
  $("attribute").textContent =
    `bimpala attribute ${data.source} --level ${episode.level} --step ${step} --action ${action}` +
    (data.seed === "0" ? "" : ` --seed ${data.seed}`) + (data.replay ? " --replay" : "");
}

function show() {
  const episode = data.episodes[$("episode").selectedIndex];
  $("step").max = episode.steps.length - 1;
  const step = $("step").valueAsNumber, decision = data.decisions[episode.steps[step]], view = data.views[decision.view];
  $("position").value = `step ${step} / ${$("step").max}`;
  $("frame").src = view.frame;
  for (const name of document.querySelectorAll(".action")) name.textContent = `“${decision.action}”`;
  showPolicy(episode, step, view);
  $("numbers").textContent = (view.numbers ?? []).map((x, i) => `${data.inputs?.[i] ?? `input ${i}`}: ${fixed(x)}`).join("\n");
  if (decision.carriers) showCarriers(decision, view.image);
  if ($("site")) showFilters(decision, view.image);
  if (decision.training) showTraining(episode, step, decision);
}

function pause() {
  clearInterval(timer);
  timer = null;
  $("toggle").textContent = "Play";
}

function go(step) {
  $("step").value = step; // the slider clamps it
  show();
}

function move(by) {
  pause();
  go($("step").valueAsNumber + by);
}

function switchEpisode(by) {
  pause();
  $("episode").selectedIndex = ($("episode").selectedIndex + by + data.episodes.length) % data.episodes.length;
  go(0);
}

function toggle() {
  if (timer !== null) return pause();
  const ended = () => $("step").value === $("step").max;
  if (ended()) go(0);
  $("toggle").textContent = "Pause";
  timer = setInterval(() => {
    go($("step").valueAsNumber + 1);
    if (ended()) pause();
  }, STEP_MS);
}

const KEYS = {
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  "[": () => switchEpisode(-1),
  "]": () => switchEpisode(1),
  p: toggle,
  P: toggle,
};

async function start() {
  await Promise.all(
    data.views.map((view) => new Promise((onload) => (view.image = element("img", { onload, src: view.frame })))),
  );
  $("back").onclick = KEYS.ArrowLeft;
  $("forward").onclick = KEYS.ArrowRight;
  $("toggle").onclick = toggle;
  $("step").oninput = () => move(0);
  $("episode").onchange = () => switchEpisode(0);
  if ($("site")) $("site").onchange = show;
  document.addEventListener("keydown", (event) => {
    // The browser keeps its shortcuts, and a wide table its sideways scrolling.
    if (!(event.key in KEYS) || event.metaKey || event.ctrlKey || event.altKey || event.target.matches(".wide")) return;
    event.preventDefault();
    KEYS[event.key]();
  });
  show();
}

start();
