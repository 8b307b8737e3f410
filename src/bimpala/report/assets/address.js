"use strict";
// The address always reopens what is shown: the viewer's level, step and node, and the section of the last link.
// A link or another level makes a new entry in the history, so Back returns to the view before it.

const ADDRESS_MS = 100;
const VISITED = "visited"; // marks the entries at which the browser knows where to scroll
let addressing = null, pendingAddress = null;

function addressOfView(section) {
  const { episode, step } = current();
  const node = chosenNode !== "output" && { node: chosenNode };
  return `#${new URLSearchParams({ level: episode.level, step: step.time, ...node, ...(section && { section }) })}`;
}

// Browsers limit how often the address may change, so this waits for a pause.
function writeAddress() {
  pendingAddress = addressOfView();
  clearTimeout(addressing);
  addressing = setTimeout(flushAddress, ADDRESS_MS);
}

function flushAddress() {
  if (pendingAddress) history.replaceState(VISITED, "", pendingAddress);
  pendingAddress = null;
}

function addAddress(section) {
  flushAddress();
  history.pushState(VISITED, "", addressOfView(section));
}

// An address without a level is the page's own or a bare section's, and shows the opening episode.
function readAddress() {
  pendingAddress = null;
  pause();
  const place = new URLSearchParams(location.hash.slice(1));
  const level = place.get("level") ?? String(data.episodes[data.opening].level), time = place.get("step") ?? "0";
  const episode = data.episodes.findIndex((each) => String(each.level) === level);
  const index = data.episodes[episode]?.steps.findIndex((step) => String(step.time) === time) ?? -1;
  $("episode").selectedIndex = episode < 0 ? data.opening : episode;
  chosenNode = place.get("node") ?? "output";
  show(Math.max(index, 0));
  $("absent").hidden = index >= 0;
  if (index < 0) sayAbsent(level, episode < 0 ? null : time);
  if (history.state !== VISITED && place.has("level")) {
    (index < 0 ? $("absent") : ($(place.get("section")) ?? document.querySelector(".viewer"))).scrollIntoView();
  }
  history.replaceState(VISITED, "");
}

function sayAbsent(level, step) {
  const [words, command] = $("absent").children;
  const asked = step === null ? `level ${level}` : `step ${step} of level ${level}`;
  command.hidden = step !== null || !/^\d+$/.test(level);
  words.textContent =
    `The address asks for ${asked}, which is not in this page. This is the start of level ${current().episode.level} instead.` +
    (command.hidden ? "" : " For a page that has it:");
  writeCommand(command.firstChild, withSeed(`bimpala report ${data.source} --level ${level}`));
}

for (const link of all("a[href^='#']")) {
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // it opens elsewhere
    event.preventDefault();
    pause();
    const section = $(link.hash.slice(1));
    addAddress(section.id);
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  };
}
onpopstate = onpageshow = readAddress;
readAddress();
