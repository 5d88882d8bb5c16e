// The chat box. The conversation lives in this tab only.

import { call, events } from "./api.js";
import { addFiles, contentPart, takeFiles } from "./attach.js";
import { byId, count, duration, make } from "./dom.js";

const turns = byId("turns");
let model;
let messages = [];
/** The controller that stops the answer that is under way. */
let answering;

export function setModel(name) {
  model = name;
}

/** Changes the conversation and scrolls to its end, unless the reader has scrolled up. */
function grow(change) {
  const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 30;
  change();
  if (follows) turns.scrollTop = turns.scrollHeight;
}

async function stream(conversation, answer, signal) {
  const body = { model, messages: conversation, stream: true, stream_options: { include_usage: true } };
  const [asked, reasoning] = [performance.now(), make("p", "reasoning")];
  let first;
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  for await (const { choices, usage } of events(response)) {
    const { content, reasoning_content: thought } = choices[0]?.delta ?? {};
    if (content || thought) first ??= performance.now();
    if (thought && !reasoning.isConnected) answer.before(reasoning);
    if (thought) grow(() => reasoning.append(thought));
    if (content) grow(() => answer.append(content));
    if (usage && first) {
      const speed = (1000 * (usage.completion_tokens - 1)) / Math.max(performance.now() - first, 1);
      byId("speed").textContent = `first token in ${duration((first - asked) / 1000)}, ${count(speed)} tokens/s`;
    }
  }
}

async function ask(text, [files, labels]) {
  const [question, answer, conversation] = [{ role: "user", content: text }, make("p", "assistant"), messages];
  grow(() => turns.append(make("p", "user", ...labels, text), answer));
  [answering, byId("send").textContent] = [new AbortController(), "Stop"];
  try {
    if (files.length) question.content = [...(await Promise.all(files.map(contentPart))), { type: "text", text }];
    await stream([...conversation, question], answer, answering.signal);
  } catch (error) {
    if (error.name !== "AbortError") grow(() => turns.append(make("p", "bad", error.message)));
    if (error.name !== "AbortError" && !answer.textContent) addFiles(files);
  }
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
  else answer.remove();
  [answering, byId("send").textContent] = [null, "Send"];
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("question").value.trim();
  if (answering) return answering.abort();
  if (!content) return;
  event.target.reset();
  ask(content, takeFiles());
});

byId("forget").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  takeFiles();
  turns.replaceChildren();
  byId("speed").textContent = "";
});
