"use strict";
// The episode viewer. It only shows numbers: all of them are computed in Python. Text goes in as text, never as HTML.

const data = JSON.parse($("data").textContent);
const STEP_MS = 250, ADDRESS_MS = 100, MOST_BARS = 6;
const VISITED = "visited"; // marks the places in the history at which the browser knows where to scroll
let timer = null, addressing = null, pendingAddress = null, chosenNode = "output";

const signed = (x, digits = 3) => (x < 0 ? "−" : "+") + String(Number(Math.abs(x).toPrecision(digits)));
const fixed = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(3);
const percent = (x, digits = 1) => `${(100 * x).toFixed(digits)}%`;
const tone = (x) => (x < 0 ? "negative" : "positive");

function tile(picture, headline, className, lines) {
  return element("figure", {}, picture, element("figcaption", {}, element("b", { className }, headline), lines.join("\n")));
}

// From a pixel's number to its centre's place in the part of the frame that the agent sees.
const placed = (pixel) => percent((pixel + 0.5 - data.margin) / (64 - 2 * data.margin));

// The part of a picture that the agent sees, with anything that is laid over it.
const seen = (...layers) => element("div", { className: "seen" }, ...layers);

// A node's pixel map over a pale frame, with a box at its place and a sign on each landmark.
function looks({ map, box }, frame, landmarks = {}) {
  const sign = (className, x, y, more = "") =>
    element("i", { className, title: className, style: `left: ${placed(x)}; top: ${placed(y)}; ${more}` });
  const side = box && percent(box[2] / (64 - 2 * data.margin));
  return seen(
    element("img", { className: "pale", src: frame, alt: "" }),
    element("img", { className: "map", src: map, alt: "What each pixel gives" }),
    ...(box ? [sign("place", box[0], box[1], `width: ${side}; height: ${side}`)] : []),
    ...Object.entries(landmarks).map(([name, [x, y]]) => sign(name, x, y)),
  );
}

// Signed bars for [label, number] pairs, largest first. The smallest are added up.
function bars(pairs) {
  const rest = pairs.length > MOST_BARS + 1 ? pairs.slice(MOST_BARS) : [];
  const rows = pairs.slice(0, pairs.length - rest.length);
  if (rest.length) rows.push([`${rest.length} more`, rest.reduce((sum, [, x]) => sum + x, 0)]);
  const largest = Math.max(...rows.map(([, x]) => Math.abs(x))) || 1;
  return rows.map(([label, x]) => {
    const style = `--share: ${percent(Math.abs(x) / largest)}; --bar: var(--${tone(x)})`;
    return element("div", { className: "part" }, element("span", {}, label), element("i", { style }), element("b", {}, fixed(x)));
  });
}

function showPolicy(episode, step, view) {
  $("probabilities").replaceChildren(
    ...data.actions.map(({ name, rows }, i) => {
      const bar = element("i", { style: `--share: ${percent(view.probabilities[i])}` });
      const className = rows.includes(episode.rows[step]) ? "chance taken" : "chance";
      return element("div", { className }, element("span", {}, name), bar, element("span", {}, percent(view.probabilities[i])));
    }),
  );
  $("value").value = view.value?.toFixed(3) ?? "none";
  const values = episode.steps.map((decision) => data.views[data.decisions[decision].view].value);
  const low = Math.min(...values), high = Math.max(...values), range = high - low || 1;
  const x = (t) => (100 * t) / Math.max(values.length - 1, 1);
  const [line, marker] = $("values").children;
  line.setAttribute("points", values.map((value, t) => `${x(t)},${30 - (30 * (value - low)) / range}`).join(" "));
  for (const end of ["x1", "x2"]) marker.setAttribute(end, x(step));
  const taken = data.actions.find(({ rows }) => rows.includes(episode.rows[step]));
  const count = taken.rows.length, reward = (x) => Number(x.toPrecision(6));
  const chance = view.probabilities[data.actions.indexOf(taken)];
  const likeliest = data.actions[view.probabilities.indexOf(Math.max(...view.probabilities))];
  $("chosen").textContent =
    `Actions are drawn at random, with these probabilities. It drew “${taken.name}”, at ${percent(chance)}` +
    (likeliest === taken ? "" : `, though “${likeliest.name}” was likelier`) +
    `, for a reward of ${reward(episode.rewards[step])}.` +
    (count > 1 ? ` The game has ${count} such actions: the bar adds their probabilities, and the panels explain their mean logit.` : "");
  $("outcome").textContent =
    `The reward that it expects, in training's scale: ${low.toFixed(2)} to ${high.toFixed(2)} over this episode.`;
  const ending = `The end: ${$("episode").selectedOptions[0].dataset.ending}, with a return of ${reward(episode.total)}.`;
  $("end").replaceChildren(
    ...(episode.end ? [seen(element("img", { src: episode.end, alt: "The frame after the last step" }))] : []),
    element("p", { className: "note" }, ending),
  );
}

// A command about this step of this episode.
function commandAt(words, episode, step) {
  return `${words} --level ${episode.level} --step ${step}` + (data.seed === "0" ? "" : ` --seed ${data.seed}`);
}

function choose(name) {
  chosenNode = name;
  go($("step").valueAsNumber);
  document.querySelector(".node[aria-pressed=true]").focus({ preventScroll: true });
}

function showNodes({ nodes }, chosen, frame) {
  const feeding = new Map(chosen.feeds), total = chosen.feeds.reduce((sum, [, x]) => sum + Math.abs(x), 0);
  const button = (node) => {
    const feeds = Math.abs(feeding.get(node.name) ?? 0) > 0.02 * total;
    const made = element(
      "button",
      { className: feeds ? "node feeds" : "node", title: node.name, onclick: () => choose(node.name) },
      ...(node.map ? [looks(node, frame)] : []),
      element("span", {}, node.short),
      element("b", { className: tone(node.score) }, signed(node.score, 2)),
    );
    made.setAttribute("aria-pressed", node === chosen);
    return made;
  };
  $("nodes").replaceChildren(
    ...[...new Set(nodes.map(({ layer }) => layer))].map((layer) =>
      element("div", { className: "layer" }, element("h4", {}, layer), ...nodes.filter((node) => node.layer === layer).map(button)),
    ),
  );
}

function showCircuit(episode, step, { circuit, action }, frame) {
  const { nodes, others, pixels, base } = circuit, output = nodes.at(-1);
  const chosen = nodes.find(({ name }) => name === chosenNode) ?? output;
  showNodes(circuit, chosen, frame);
  const eigenvalue = chosen.eigenvalue == null ? "" : `, with λ = ${signed(chosen.eigenvalue)},`;
  $("node").textContent =
    chosen === output
      ? `The centred logit is ${fixed(output.score)}: the ${output.map ? "pixels" : "inputs"} give ${fixed(pixels)} and the biases ${fixed(base)}.`
      : `${chosen.name}${eigenvalue} carries ${fixed(chosen.score)} of the centred logit's ${fixed(output.score)}.`;
  $("looks").replaceChildren(...(chosen.map ? [looks(chosen, frame, episode.landmarks[step])] : bars(chosen.inputs)));
  if ($("box")) $("box").hidden = !chosen.box;
  const words = { biases: "biases, directly", pixels: output.map ? "pixels, directly" : "inputs", remainder: `the other ${others.toLocaleString("en")} nodes` };
  const label = (source) =>
    nodes.some(({ name }) => name === source)
      ? element("button", { className: "link", onclick: () => choose(source) }, source)
      : (words[source] ?? source);
  $("feeds").replaceChildren(...bars(chosen.feeds.map(([source, flow]) => [label(source), flow])));

  const attribute = `bimpala attribute ${data.source} ${chosen.attribute}`;
  const [purpose, command] =
    chosen !== output && data.taped
      ? ["The training experience that built it:", chosen.eigenvalue == null ? commandAt(attribute, episode, step) : attribute]
      : ["The whole circuit, with its figure and its test:", `${commandAt(`bimpala circuit ${data.source}`, episode, step)} --action ${action} --centred`];
  $("purpose").textContent = purpose;
  $("command").textContent = command;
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
    `${commandAt(`bimpala attribute ${data.source}`, episode, step)} --action ${action}` + data.replay;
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
  $("numbers").textContent = numbers.length ? ["What the network is given:", ...numbers].join("\n") : "";
  if (decision.circuit) showCircuit(episode, step, decision, view.frame);
  if (decision.training) showTraining(episode, step, decision);
}

// Browsers limit how often the address may change, so it waits for a pause.
function writeAddress() {
  const { level } = data.episodes[$("episode").selectedIndex];
  const place = new URLSearchParams({ level, step: $("step").value, ...(chosenNode !== "output" && { node: chosenNode }) });
  pendingAddress = `#${place}`;
  clearTimeout(addressing);
  addressing = setTimeout(flushAddress, ADDRESS_MS);
}

function flushAddress() {
  if (pendingAddress) history.replaceState(VISITED, "", pendingAddress);
  pendingAddress = null;
}

// An address without a level is the page's own or a section's, and leaves the viewer as it is.
function readAddress() {
  const place = new URLSearchParams(location.hash.slice(1)), level = place.get("level");
  pause();
  if (level === null) return show($("step").valueAsNumber);
  const index = data.episodes.findIndex((episode) => String(episode.level) === level);
  const step = Number(place.get("step") ?? 0), found = data.episodes[index]?.steps[step] !== undefined;
  $("episode").selectedIndex = index < 0 ? data.opening : index;
  chosenNode = place.get("node") ?? "output";
  show(found ? step : 0);
  $("absent").hidden = found;
  if (!found) sayAbsent(level, index < 0 ? null : place.get("step"));
  if (history.state !== VISITED) (found ? document.querySelector(".viewer") : $("absent")).scrollIntoView();
  history.replaceState(VISITED, "");
}

function sayAbsent(level, step) {
  const [words, command] = $("absent").children, shown = data.episodes[$("episode").selectedIndex];
  const asked = step === null ? `level ${level}` : `step ${step} of level ${level}`;
  command.hidden = step !== null || !/^\d+$/.test(level);
  words.textContent =
    `The address asks for ${asked}, which is not in this page. This is the start of level ${shown.level} instead.` +
    (command.hidden ? "" : " For a page that has it:");
  command.firstChild.textContent = `bimpala report ${data.source} --level ${level}` + (data.seed === "0" ? "" : ` --seed ${data.seed}`);
}

function pause() {
  clearInterval(timer);
  timer = null;
  $("toggle").textContent = "Play";
}

function go(step) {
  $("absent").hidden = true;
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

function start() {
  $("back").onclick = KEYS.ArrowLeft;
  $("forward").onclick = KEYS.ArrowRight;
  $("toggle").onclick = toggle;
  $("step").oninput = () => move(0);
  $("episode").onchange = () => switchEpisode(0);
  document.addEventListener("keydown", (event) => {
    // The browser keeps its shortcuts. But many keyboards need AltGr or Option for a bracket, which also set these.
    const typed = "[]".includes(event.key) && event.altKey;
    if (!Object.hasOwn(KEYS, event.key) || event.metaKey || ((event.ctrlKey || event.altKey) && !typed)) return;
    if ($("enlarged").open) return;
    event.preventDefault();
    KEYS[event.key]();
  });
  document.body.style.setProperty("--zoom", 64 / (64 - 2 * data.margin));
  for (const link of all("a[href^='#']")) link.onclick = flushAddress; // so that Back returns to this view
  $("episode").selectedIndex = data.opening;
  onhashchange = onpageshow = readAddress;
  readAddress();
}

start();
