// The token view. A record is laid out in blocks of plain text, and only the blocks near the
// screen get an element for each token. So it scrolls at any length, and the browser can search it.

const PROBABILITY_STEPS = [0.9, 0.5, 0.1, 0.01];
// A block ends at the first line end after this many tokens, or at three times as many.
const BLOCK_TOKENS = 300;
const MAP_CELLS = 400;

const $ = (selector) => document.querySelector(selector);
const [panel, tokenList, map, view] = ["#tokens", "#token-list", "#map", "#view"].map($);
const data = JSON.parse($("#token-list-data").textContent);
const FLAGS = data.flag_bits;
const count = data.ids.length;
const stretches = data.stretches.map(([start, end, kind, exchange, message]) => ({
  start, end, kind, exchange, message,
}));
const stretchOf = new Array(count);
for (const stretch of stretches) stretchOf.fill(stretch, stretch.start, stretch.end);

let blocks = [];
let selected = 0;
const nearScreen = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => draw(target, isIntersecting)),
  { rootMargin: "100% 0px" },
);

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function picture(sha256) {
  const src = panel.dataset.images + sha256;
  return Object.assign(element("img", "picture"), { loading: "lazy", alt: `Image ${sha256.slice(0, 8)}`, src });
}

function spelled(position) {
  // A token that holds only the first bytes of a character has no text of its own.
  return data.texts[position].replaceAll("\n", "↵\n") || "◌";
}

function quoted(text) {
  return text ? `"${text.replaceAll("\n", "\\n").replaceAll("\t", "\\t")}"` : "no text of its own";
}

function rarityOf(position) {
  const logprob = data.logprobs[position];
  return logprob === null ? -1 : PROBABILITY_STEPS.filter((step) => Math.exp(logprob) < step).length;
}

function classesOf(position) {
  const isSampled = data.flags[position] & FLAGS.SAMPLED;
  return [
    "token",
    position % 2 && "odd",
    data.loss[position] ? "trained" : isSampled && "repeated",
    data.logprobs[position] !== null && `p${rarityOf(position)}`,
    position === data.split && "parts",
    position === selected && "selected",
  ].filter(Boolean).join(" ");
}

function draw(block, inDetail) {
  if (block.inDetail === inDetail) return;
  block.inDetail = inDetail;
  const [shown, gap] = view.elements.ids.checked ? [(position) => data.ids[position], " "] : [spelled, ""];
  const parts = [];
  for (let position = block.start; position < block.end; ) {
    const stretch = stretchOf[position];
    const part = element("span", `stretch ${stretch.kind}`);
    if (position === stretch.start && stretch.kind !== "scaffold") {
      part.dataset.label = stretch.kind.replace("_", " ");
    }
    if (data.images[position]) part.append(picture(data.images[position]));
    let text = "";
    for (const end = Math.min(stretch.end, block.end); position < end; position++) {
      if (inDetail) {
        const token = element("span", classesOf(position), shown(position));
        token.dataset.position = position;
        part.append(token, gap);
      } else text += shown(position) + gap;
    }
    if (text) part.append(text);
    parts.push(part);
  }
  block.replaceChildren(...parts);
}

function layOut() {
  const showsIds = view.elements.ids.checked;
  const endsLine = (position) =>
    showsIds ? stretchOf[position].end === position + 1 : data.texts[position].endsWith("\n");
  nearScreen.disconnect();
  blocks = [];
  for (let start = 0; start < count; start = blocks.at(-1).end) {
    let end = Math.min(start + BLOCK_TOKENS, count);
    while (end < Math.min(start + 3 * BLOCK_TOKENS, count) && !endsLine(end - 1)) end++;
    const block = Object.assign(element("div", "block"), { start, end });
    draw(block, false);
    nearScreen.observe(block);
    blocks.push(block);
  }
  tokenList.replaceChildren(...blocks);
}

// Of a cell's tokens, the map shows the one that a reader would look for, however few there are.
function drawMap() {
  const size = Math.ceil(count / MAP_CELLS);
  const rank = panel.dataset.colour === "logprob" ? rarityOf : (position) => data.loss[position];
  const cells = [];
  for (let start = 0; start < count; start += size) {
    const end = Math.min(start + size, count);
    let shown = start;
    for (let position = start; position < end; position++) {
      if (rank(position) > rank(shown)) shown = position;
    }
    const cell = element("span", `${stretchOf[shown].kind} p${rarityOf(shown)}`);
    cell.classList.toggle("trained", data.loss[shown] === 1);
    cell.style.flexGrow = end - start;
    cells.push(cell);
  }
  $("#map .cells").replaceChildren(...cells);
}

function recolour() {
  panel.dataset.colour = view.elements.colour.value;
  drawMap();
}

function sourceOf(position) {
  const { exchange, message } = stretchOf[position];
  if (!exchange) return "–";
  const call = `call ${data.calls[exchange] ?? exchange}`;
  const sent = message === null ? call : `${call}, messages[${message}]`;
  const link = element("a", "", data.flags[position] & FLAGS.OUTPUT ? `${call}, reply` : sent);
  link.href = panel.dataset.exchanges + encodeURIComponent(exchange);
  return link;
}

function inspect(position) {
  const [logprob, flags] = [data.logprobs[position], data.flags[position]];
  const probability = Math.exp(logprob);
  const chance = probability < 0.001 ? probability.toExponential(1) : probability.toFixed(3);
  const fields = {
    text: data.texts ? quoted(data.texts[position]) : "–",
    position,
    id: data.ids[position],
    kind: stretchOf[position].kind.replace("_", " "),
    loss: data.loss[position] ? "trained" : "none",
    logprob: logprob === null ? "unknown" : `${logprob.toFixed(4)} (p ${chance})`,
    flags: Object.keys(FLAGS).filter((name) => flags & FLAGS[name]).join(" ") || "none",
    source: sourceOf(position),
  };
  for (const field of document.querySelectorAll("#inspector dd")) {
    field.replaceChildren(fields[field.dataset.field]);
  }
}

function select(position, scroll) {
  selected = Math.max(0, Math.min(position, count - 1));
  draw(blocks.find((block) => selected < block.end), true);
  tokenList.querySelector(".selected")?.classList.remove("selected");
  const token = tokenList.querySelector(`[data-position="${selected}"]`);
  token.classList.add("selected");
  if (scroll) token.scrollIntoView({ block: scroll });
  $("#map .here").style.left = `${(100 * selected) / count}%`;
  inspect(selected);
}

function nextTrained(step) {
  for (let position = selected + step; position >= 0 && position < count; position += step) {
    if (data.loss[position] && !data.loss[position - 1]) return position;
  }
  return selected;
}

const MOVES = {
  ArrowLeft: () => selected - 1,
  ArrowRight: () => selected + 1,
  ArrowUp: () => stretchOf[Math.max(selected - 1, 0)].start,
  ArrowDown: () => stretchOf[selected].end,
  Home: () => 0,
  End: () => count - 1,
  n: () => nextTrained(1),
  p: () => nextTrained(-1),
  s: () => data.split ?? selected,
};

function writeAddress() {
  const state = new URLSearchParams(new FormData(view));
  state.set("token", selected);
  history.replaceState(null, "", `#${state}`);
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  view.elements.colour.value = state.get("colour") ?? view.elements.colour.value;
  view.elements.ids.checked ||= state.has("ids");
  recolour();
  layOut();
  const position = Number.parseInt(state.get("token"));
  if (Number.isNaN(position)) {
    select(data.loss.indexOf(1));
    // Scrolling to it would hide the record's facts and its split.
    if (tokenList.querySelector(".selected").getBoundingClientRect().bottom > innerHeight) select(0);
  } else {
    select(position, "center");
    focusTokens();
  }
}

function focusTokens() {
  tokenList.focus({ preventScroll: true });
}

// The keys work anywhere on the page, unless what has the focus needs them itself.
function isMove({ key, target, altKey, ctrlKey, metaKey }) {
  const isTaken = key.startsWith("Arrow") && target.matches("[type=radio], #split .table");
  return Object.hasOwn(MOVES, key) && !(isTaken || altKey || ctrlKey || metaKey);
}

function onToken(type, act) {
  tokenList.addEventListener(type, ({ target }) => {
    if (target.dataset.position) act(Number(target.dataset.position));
  });
}

onToken("mouseover", inspect);
onToken("click", (position) => {
  select(position);
  writeAddress();
});
tokenList.addEventListener("mouseleave", () => inspect(selected));
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("body, #token-list")) $("#inspector a")?.click();
  if (isMove(event)) {
    event.preventDefault();
    select(MOVES[event.key](), "nearest");
  }
});
// Not on keydown: browsers refuse to change the address as fast as a held key repeats.
document.addEventListener("keyup", (event) => isMove(event) && writeAddress());
// An option that was clicked would keep the arrows. It takes the focus after this event.
view.addEventListener("pointerup", () => setTimeout(focusTokens));
map.addEventListener("click", ({ clientX }) => {
  const { left, width } = map.getBoundingClientRect();
  select(Math.floor((count * (clientX - left)) / width), "center");
  writeAddress();
});
view.addEventListener("change", ({ target }) => {
  recolour();
  if (target.name === "ids") {
    layOut();
    select(selected, "nearest");
  }
  writeAddress();
});
addEventListener("hashchange", readAddress);

readAddress();
// On a narrow screen, the place where the two records part could be out of sight.
const parting = $("#split .parts");
if (parting) $("#split .table").scrollLeft = parting.offsetLeft - $("#split .table").clientWidth / 2;
