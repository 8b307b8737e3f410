"use strict";
// The episode viewer. It only shows numbers: all of them are computed in Python. Text goes in as text, never as HTML.

const data = JSON.parse($("data").textContent);
const RED = [194, 65, 12], BLUE = [29, 78, 216];
const STEP_MS = 250, ADDRESS_MS = 100;
let timer = null, addressing = null;

const signed = (x, digits = 3) => (x < 0 ? "−" : "+") + String(Number(Math.abs(x).toPrecision(digits)));
const fixed = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(3);
const percent = (x, digits = 1) => `${(100 * x).toFixed(digits)}%`;
const tone = (x) => (x < 0 ? "negative" : "positive");

function tile(picture, headline, className, lines) {
  return element("figure", {}, picture, element("figcaption", {}, element("b", { className }, headline), lines.join("\n")));
}

// The part of a picture that the agent sees, with a sign on each landmark.
function seen(picture, landmarks = {}) {
  const place = (pixel) => percent((pixel + 0.5 - data.margin) / (64 - 2 * data.margin));
  const signs = Object.entries(landmarks).map(([name, [x, y]]) =>
    element("i", { className: name, title: name, style: `left: ${place(x)}; top: ${place(y)}` }),
  );
  return element("div", { className: "seen" }, picture, ...signs);
}

// A map of signed bytes over a pale frame. Cell i is centred on pixel first + stride × i.
function overlay({ frame, landmarks }, encoded) {
  const cells = Int8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
  const side = Math.sqrt(cells.length), [first, stride] = data.centres[side], zoom = 2;
  const canvas = element("canvas", { width: 64 * zoom, height: 64 * zoom });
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
  return seen(canvas, landmarks);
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
  const count = taken.rows.length, reward = (x) => Number(x.toPrecision(6));
  $("chosen").textContent =
    `It chose “${taken.name}”, for a reward of ${reward(episode.rewards[step])}.` +
    (count > 1 ? ` ${count} actions do that: the bar adds their probabilities, and the panels explain their mean logit.` : "");
  $("outcome").textContent =
    `The reward that it expects, in training's scale: ${low.toFixed(2)} to ${high.toFixed(2)} over this episode.`;
  const steps = `${episode.steps.length} step${episode.steps.length > 1 ? "s" : ""}`;
  const ending = `The end: ${episode.ending} after ${steps}, with a return of ${reward(episode.total)}.`;
  $("end").replaceChildren(
    ...(episode.end ? [seen(element("img", { src: episode.end, alt: "The frame after the last step" }))] : []),
    element("p", { className: "note" }, ending),
  );
}

function showCarriers({ carriers }, scene) {
  const { indices, values, contributions, maps, rest, others, bias, logit, residual } = carriers;
  $("terms").replaceChildren(
    ...contributions.map((term, i) =>
      tile(data.placed ? overlay(scene, maps[i]) : parts(maps[i]), fixed(term), tone(term), [`eigenvector ${indices[i]}`, `λ = ${signed(values[i])}`]),
    ),
  );
  const shown = contributions.reduce((sum, term) => sum + term);
  $("sum").textContent =
    `These give ${fixed(shown)}, ${others ? `the other ${others} give ${fixed(rest)}, ` : ""}and the bias ${fixed(bias)}. ` +
    `Together that is the network's own ${fixed(logit)}, to within ${residual.toExponential(0).replace("-", "−")}.`;
}

function showFilters({ view }, scene) {
  const { values, limits, maps } = data.filters[$("site").value];
  $("activations").replaceChildren(
    ...values.map((value, i) =>
      tile(overlay(scene, maps[view][i]), `eigenfilter ${i}`, "", [`λ = ${signed(value)}`, `full colour is ±${signed(limits[i]).slice(1)}`]),
    ),
  );
}

function showTraining(episode, step, { training, action }) {
  for (const side of ["supporting", "opposing"]) {
    $(side).replaceChildren(
      ...training[side].map(([id, score]) => {
        const sample = data.samples[id], lines = [`environment step ${id.toLocaleString("en")}`];
        if (sample.action) {
          lines.unshift(`chose ${sample.action}`, `advantage ${signed(sample.advantage, 2)}`, `level ${sample.level}`, `episode step ${sample.step}`);
        }
        const picture = seen(element("img", { src: sample.frame, alt: `A training frame of level ${sample.level}` }));
        return tile(picture, signed(score), tone(score), lines);
      }),
    );
  }
  const { output, base, attributed, residual, shown } = training;
  $("account").textContent =
    `The logit, with no mean taken off, is ${fixed(output)}: it started at ${fixed(base)}, and all the scores add ${fixed(attributed)}, ` +
    `which misses by ${residual.toExponential(0).replace("-", "−")} of the change. The frames shown hold ${percent(shown, 2)} of all the scores' size.`;
  $("attribute").textContent =
    `bimpala attribute ${data.source} --level ${episode.level} --step ${step} --action ${action}` +
    (data.seed === "0" ? "" : ` --seed ${data.seed}`) + (data.replay ? " --replay" : "");
}

function show(wanted) {
  const episode = data.episodes[$("episode").selectedIndex];
  $("step").max = episode.steps.length - 1;
  $("step").value = wanted; // the slider clamps it
  const step = $("step").valueAsNumber, decision = data.decisions[episode.steps[step]], view = data.views[decision.view];
  $("position").value = `step ${step} / ${$("step").max}`;
  $("frame").src = view.frame;
  for (const name of all(".action")) name.textContent = `“${decision.action}”`;
  showPolicy(episode, step, view);
  const numbers = (view.numbers ?? []).map((x, i) => `${data.inputs?.[i] ?? `input ${i}`}: ${fixed(x)}`);
  $("numbers").textContent = numbers.length ? ["The bars are its inputs, from the top:", ...numbers].join("\n") : "";
  const scene = { frame: view.image, landmarks: episode.landmarks[step] };
  if (decision.carriers) showCarriers(decision, scene);
  if ($("site")) showFilters(decision, scene);
  if (decision.training) showTraining(episode, step, decision);
}

// Browsers limit how often the address may change, so it waits for a pause.
function writeAddress() {
  const { level } = data.episodes[$("episode").selectedIndex];
  const place = new URLSearchParams({ level, step: $("step").value, ...($("site") && { gate: $("site").value }) });
  clearTimeout(addressing);
  addressing = setTimeout(() => history.replaceState(null, "", `#${place}`), ADDRESS_MS);
}

function readAddress() {
  const place = new URLSearchParams(location.hash.slice(1));
  const indexOf = (choices, name) => Math.max(choices.map(String).indexOf(place.get(name)), 0);
  $("episode").selectedIndex = indexOf(data.episodes.map(({ level }) => level), "level");
  if ($("site")) $("site").selectedIndex = indexOf([...$("site").options].map(({ value }) => value), "gate");
  pause();
  show(Number(place.get("step")) || 0);
}

function pause() {
  clearInterval(timer);
  timer = null;
  $("toggle").textContent = "Play";
}

function go(step) {
  show(step);
  writeAddress();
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
  if ($("site")) $("site").onchange = () => go($("step").valueAsNumber);
  document.addEventListener("keydown", (event) => {
    // The browser keeps its shortcuts. But many keyboards need AltGr or Option for a bracket, which also set these.
    const arrow = event.key.startsWith("Arrow"), typed = "[]".includes(event.key) && event.altKey;
    if (!Object.hasOwn(KEYS, event.key) || event.metaKey || ((event.ctrlKey || event.altKey) && !typed)) return;
    if ($("enlarged").open || (arrow && event.target.matches(".wide"))) return;
    event.preventDefault();
    KEYS[event.key]();
  });
  document.body.style.setProperty("--zoom", 64 / (64 - 2 * data.margin));
  onhashchange = onpageshow = readAddress;
  readAddress();
}

start();
