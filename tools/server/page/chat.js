// The chat page. What the user or the model wrote enters the page only as text, never as HTML.

const element = (id) => document.getElementById(id);
const main = document.querySelector("main");

let apiKey = ""; // It is kept only in memory, so a reload asks for it again.
let model = "";
let messages = [];
let running = null; // The AbortController of the reply that is being written.

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    element("unlock").hidden = false;
    element("key").focus();
    throw new Error(apiKey ? "The server refused that key." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

// Yields the text of each server-sent event.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

// Makes a change, and follows it down the page unless the reader has scrolled up.
function following(change) {
  const isAtEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  change();
  if (isAtEnd) main.scrollTop = main.scrollHeight;
}

function showChunk(turn, event) {
  const chunk = JSON.parse(event);
  if (chunk.error) throw new Error(chunk.error.message);
  const { delta = {}, finish_reason: finish } = chunk.choices[0] ?? {};
  if (delta.reasoning_content) {
    turn.querySelector("details").hidden = false;
    turn.querySelector(".reasoning").append(delta.reasoning_content);
  }
  if (delta.content) turn.querySelector(".answer").append(delta.content);
  if (finish === "length") turn.querySelector(".status").textContent = "The context is full.";
  if (chunk.receipt) offerReceipt(turn.querySelector(".receipt"), chunk.id, event);
}

function offerReceipt(link, id, event) {
  // A seed may have more digits than a JavaScript number holds, so numbers keep their own text.
  const exact = (key, value, context) =>
    typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
  const receipt = JSON.stringify(JSON.parse(event, exact).receipt);
  link.href = URL.createObjectURL(new Blob([receipt, "\n"], { type: "application/json" }));
  link.download = `receipt-${id}.json`;
  link.hidden = false;
}

function setRunning(controller) {
  running = controller;
  element("send").hidden = Boolean(controller);
  element("stop").hidden = !controller;
}

async function reply(question) {
  const turn = element("turn").content.firstElementChild.cloneNode(true);
  turn.querySelector(".question").textContent = question;
  element("log").append(turn);
  main.scrollTop = main.scrollHeight;
  const asked = [...messages, { role: "user", content: question }];
  const body = JSON.stringify({ model, messages: asked, stream: true, receipt: true });
  const { signal } = running;
  let failure = null;
  try {
    const response = await request("v1/chat/completions", { method: "POST", body, signal });
    for await (const event of eventsOf(response)) following(() => showChunk(turn, event));
  } catch (error) {
    failure = error;
  }
  if (!turn.isConnected) return; // A new chat has begun.

  const content = turn.querySelector(".answer").textContent;
  if (failure && !signal.aborted) showError(failure);
  if (failure && !content && turn.querySelector("details").hidden) {
    // Nothing was written, so the question goes back to where it can be changed and sent again.
    turn.remove();
    element("message").value = [question, element("message").value].filter(Boolean).join("\n");
    return;
  }
  messages = [...asked, { role: "assistant", content }];
  following(() => {
    if (failure) turn.querySelector(".status").textContent = signal.aborted ? "Stopped." : "Cut short.";
    turn.querySelector("article").setAttribute("aria-busy", "false");
  });
}

function showError(error) {
  // A TypeError is how fetch says that the connection failed.
  const cause = error instanceof TypeError ? `The server cannot be reached (${error.message}).` : error.message;
  element("error").textContent = cause;
}

async function connect() {
  element("error").textContent = "";
  try {
    model = (await (await request("v1/models")).json()).data[0].id;
  } catch (error) {
    showError(error);
    return;
  }
  element("model").textContent = model;
  element("unlock").hidden = true;
  element("message").focus();
}

element("compose").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = element("message").value;
  if (running || !question.trim()) return;
  element("message").value = element("error").textContent = "";
  element("message").focus();
  setRunning(new AbortController());
  await reply(question);
  setRunning(null);
});

element("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("compose").requestSubmit();
});

element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = element("key").value.trim();
  element("key").value = "";
  connect();
});

element("stop").addEventListener("click", () => {
  running?.abort();
  element("message").focus();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

element("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  for (const link of document.querySelectorAll(".receipt")) URL.revokeObjectURL(link.href);
  element("log").replaceChildren();
  element("error").textContent = "";
  element("message").focus();
});

connect();
