"use strict";
// The episode viewer. It only shows numbers: all of them are computed in Python. Text goes in as text, never as HTML.

const data = JSON.parse($("data").textContent);
const STEP_MS = 250, MOST_BARS = 6;
const SOURCES = {
  mouse: "the mouse's own pixels", cheese: "the pixels of the cheese", path: "the pixels of the way to the cheese",
  "other floor": "the floor off that way", walls: "the pixels of the walls", pixels: "the pixels", biases: "the biases, which no input changes",
};
const SHOWN_PIXELS = 64 - 2 * data.shownMargin;
let timer = null, chosenNode = "output";

const signed = (x, digits = 3) => (x < 0 ? "−" : "+") + String(Number(Math.abs(x).toPrecision(digits)));
const fixed = (x) => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(3);
const percent = (x, digits = 1) => `${(100 * x).toFixed(digits)}%`;
const tone = (x) => (x < 0 ? "negative" : "positive");

function tile(picture, headline, className, lines) {
  return element("figure", {}, picture, element("figcaption", {}, element("b", { className }, headline), lines.join("\n")));
}

// From a pixel's number to its centre's place in the part of the frame that is shown.
const placed = (pixel) => percent((pixel + 0.5 - data.shownMargin) / SHOWN_PIXELS);

// The part of a picture that is shown, with anything that is laid over it.
const seen = (...layers) => element("div", { className: "seen" }, ...layers);

// A node's pixel map over a pale frame, with a box at its place and a sign on each landmark.
function looks({ map, box }, frame, landmarks = {}) {
  const sign = (className, x, y, pixels) =>
    element("i", { className, title: className, style: `left: ${placed(x)}; top: ${placed(y)}; --side: ${percent(pixels / SHOWN_PIXELS)}` });
  return seen(
    element("img", { className: "pale", src: frame, alt: "" }),
    element("img", { className: "map", src: map, alt: "What each pixel gives" }),
    ...(box ? [sign("place", ...box)] : []),
    ...Object.entries(landmarks).map(([name, [x, y]]) => sign(name, x, y, data.cell)),
  );
}

// A short observation's numbers, each beside its name.
const listed = (numbers) =>
  numbers.map(([name, x]) => element("div", { className: "number" }, element("span", {}, name), element("span", {}, signed(x))));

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

// The episode that is shown, with its step, and what the agent saw and did there.
function current() {
  const episode = data.episodes[$("episode").selectedIndex], index = $("step").valueAsNumber;
  const step = episode.steps[index], decision = data.decisions[step.decision];
  const action = data.actions.find(({ name }) => name === decision.action);
  return { episode, index, step, decision, action, view: data.views[decision.view] };
}

const reward = (x) => String(Number(x.toPrecision(6))).replace("-", "−");

function showPolicy({ step, action, view }) {
  $("probabilities").replaceChildren(
    ...data.actions.map((each, i) => {
      const share = percent(view.probabilities[i]), className = each === action ? "chance taken" : "chance";
      return element("div", { className }, element("span", {}, each.name), element("i", { style: `--share: ${share}` }), element("span", {}, share));
    }),
  );
  const chance = view.probabilities[data.actions.indexOf(action)];
  const likeliest = data.actions[view.probabilities.indexOf(Math.max(...view.probabilities))];
  $("chosen").textContent =
    `It drew “${action.name}”, at ${percent(chance)}` +
    (likeliest === action ? "" : `, though “${likeliest.name}” was likelier`) +
    `, for a reward of ${reward(step.reward)}.` +
    (action.count > 1 ? ` The game has ${action.count} such actions: the bar adds their probabilities, and the panels explain their mean logit.` : "");
}

function showValue({ episode, index, view }) {
  $("value").value = view.value?.toFixed(3).replace("-", "−") ?? "none";
  const values = episode.steps.map(({ decision }) => data.views[data.decisions[decision].view].value);
  const low = Math.min(...values), high = Math.max(...values), range = high - low || 1;
  const x = (i) => (100 * i) / Math.max(values.length - 1, 1);
  const [line, marker] = $("values").children;
  line.setAttribute("points", values.map((value, i) => `${x(i)},${30 - (30 * (value - low)) / range}`).join(" "));
  for (const end of ["x1", "x2"]) marker.setAttribute(end, x(index));
  $("outcome").textContent = `The reward that it expects, in training's scale: ${signed(low)} to ${signed(high)} over these steps.`;
}

function showEnd({ episode }) {
  const gap = episode.steps.findIndex(({ time }, index) => time !== index);
  const skipped = gap < 0 ? "" : ` Steps ${gap} to ${episode.steps[gap].time - 1} are not in this page.`;
  const ending = `How it ends: ${$("episode").selectedOptions[0].dataset.ending}, with a return of ${reward(episode.total)}.`;
  $("end").replaceChildren(
    ...(episode.end ? [seen(element("img", { src: episode.end, alt: "The frame after the last step" }))] : []),
    element("p", { className: "note" }, ending + skipped),
  );
}

const withSeed = (command) => command + (data.seed === "0" ? "" : ` --seed ${data.seed}`);

// A command about this step of this episode.
const commandAt = (words, { episode, step }) => withSeed(`${words} --level ${episode.level} --step ${step.time}`);

function choose(name) {
  chosenNode = name;
  go($("step").valueAsNumber);
  document.querySelector(".node[aria-pressed=true]").focus({ preventScroll: true });
  $("looks").scrollIntoView({ block: "nearest" });
}

// What decided the move: the largest part of its centred logit on each side.
function verdict({ nodes, sources }, action) {
  const logit = nodes.at(-1).score, ranked = sources.toSorted((a, b) => b[1] - a[1]);
  const named = ([name, x]) => `${Object.hasOwn(SOURCES, name) ? SOURCES[name] : `“${name}”`} (${signed(x)})`;
  const pushes = [
    ...(ranked[0][1] > 0 ? [`The largest push for it comes from ${named(ranked[0])}.`] : []),
    ...(ranked.at(-1)[1] < 0 ? [`The largest push against it comes from ${named(ranked.at(-1))}.`] : []),
  ];
  const lean = logit < 0 ? `leans against “${action.name}”, which was drawn by chance` : `leans towards “${action.name}”`;
  return [`The network ${lean}: its logit is ${signed(Math.abs(logit)).slice(1)} ${logit < 0 ? "below" : "above"} the mean of all.`, ...pushes].join(" ");
}

function showNodes({ nodes }, chosen, frame) {
  const feeding = new Map(chosen.feeds), total = chosen.feeds.reduce((sum, [, x]) => sum + Math.abs(x), 0);
  const button = (node) => {
    const feeds = Math.abs(feeding.get(node.name) ?? 0) > 0.02 * total;
    const made = element(
      "button",
      { className: feeds ? "node feeds" : "node", title: node.name, onclick: () => choose(node.name) },
      ...(node.map ? [looks(node, frame)] : []),
      element("span", {}, ...node.name.split(/(?<=\/)/).map((part) => element("span", {}, part))),
      element("b", { className: tone(node.score) }, signed(node.score, 2)),
    );
    made.setAttribute("aria-pressed", node === chosen);
    return made;
  };
  $("nodes").replaceChildren(...nodes.map(button));
}

function showCircuit(now) {
  const { action, decision: { circuit }, view: { frame, landmarks } } = now;
  const { nodes, others, pixels, base } = circuit, output = nodes.at(-1);
  const chosen = nodes.find(({ name }) => name === chosenNode) ?? output;
  $("verdict").textContent = verdict(circuit, action);
  showNodes(circuit, chosen, frame);
  const details = [chosen.where, chosen.eigenvalue == null ? null : `eigenvalue ${signed(chosen.eigenvalue)}`].filter(Boolean);
  $("node").textContent =
    chosen === output
      ? `The centred logit is ${fixed(output.score)}: the ${output.map ? "pixels" : "inputs"} give ${fixed(pixels)} and the biases ${fixed(base)}.`
      : `${chosen.name}${details.length ? ` (${details.join("; ")})` : ""} carries ${fixed(chosen.score)} of the centred logit's ${fixed(output.score)}.`;
  $("looks").replaceChildren(...(chosen.map ? [looks(chosen, frame, landmarks)] : bars(chosen.inputs)));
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
      ? ["The training experience that built it:", chosen.eigenvalue == null ? commandAt(attribute, now) : attribute]
      : ["The whole circuit, with its figure and its test:", `${commandAt(`bimpala circuit ${data.source}`, now)} --action ${action.typed} --centred`];
  $("purpose").textContent = purpose;
  writeCommand($("command"), command);
}

function showTraining(now) {
  const { training } = now.decision;
  for (const side of ["supporting", "opposing"]) {
    $(side).replaceChildren(
      ...training[side].map(([id, score]) => {
        const sample = data.samples[id], lines = [`environment step ${id.toLocaleString("en")}`];
        if (sample.action !== null) {
          lines.unshift(`chose “${sample.action}”`, `advantage ${signed(sample.advantage, 2)}`, `level ${sample.level}`, `episode step ${sample.step}`);
        }
        const alt = `A training frame of level ${sample.level}`;
        const picture = sample.frame ? seen(element("img", { src: sample.frame, alt })) : element("div", { className: "numbers" }, ...listed(sample.numbers));
        return tile(picture, signed(score), tone(score), lines);
      }),
    );
  }
  const { output, base, attributed, residual, shown } = training;
  $("account").textContent =
    `The logit, with no mean taken off, is ${fixed(output)}: it started at ${fixed(base)}, and all the scores add ${fixed(attributed)}, ` +
    `which misses by ${residual.toExponential(0).replace("-", "−")} of the change. The frames shown hold ${percent(shown, 2)} of all the scores' size.`;
  writeCommand($("attribute"), `${commandAt(`bimpala attribute ${data.source}`, now)} --action ${now.action.typed}${data.replay}`);
}

function show(index) {
  const { steps } = data.episodes[$("episode").selectedIndex];
  $("step").max = steps.length - 1;
  $("step").value = index; // the slider clamps it
  const now = current(), { frame, numbers } = now.view;
  $("position").value = `step ${now.step.time} / ${steps.at(-1).time}`;
  $("frame").parentElement.hidden = !frame;
  if (frame) $("frame").src = frame;
  $("numbers").replaceChildren(...(numbers.length ? [element("h3", {}, "Inputs"), ...listed(numbers)] : []));
  for (const name of all(".action")) name.textContent = `“${now.action.name}”`;
  showPolicy(now);
  showValue(now);
  showEnd(now);
  if (now.decision.circuit) showCircuit(now);
  if (now.decision.training) showTraining(now);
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
  $("absent").hidden = true;
  show(0);
  addAddress();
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
  // Each step draws the panels anew, so a button would be gone before a click on it ends.
  document.querySelector(".panels").onpointerdown = pause;
  document.body.style.setProperty("--zoom", 64 / SHOWN_PIXELS);
  document.body.style.setProperty("--unseen", percent((data.margin - data.shownMargin) / SHOWN_PIXELS));
}

start();
