// The conversation. Each model sees only the turns that it has answered, with its own answers.

import { byId, element } from "../../web/dom.js";
import { Answer } from "./answer.js";
import { thumbnail } from "./images.js";

// Each has the user's messages (one, or none if it only sends tools' results), and the answers by label.
let turns = [];

export function clearTurns() {
  turns = [];
  byId("turns").replaceChildren();
}

// Draws the turn, and returns its answers, which have not begun.
export function addTurn({ text, images }, targets, settings) {
  const isEmpty = !text.trim() && !images.length;
  const asked = isEmpty ? targets.filter(awaitsResults) : targets;
  if (!asked.length) throw new Error("Write a message, or add an image.");
  const messages = isEmpty ? [] : [userMessage(text, images)];
  const answers = new Map(asked.map((target) => [target.label, newAnswer(target, messages, settings)]));
  turns.push({ messages, answers });

  const question = element(
    "div",
    { className: "question" },
    element("div", { className: "images" }, images.map(thumbnail)),
    isEmpty ? element("small", {}, "The tools' results") : element("p", { className: "text" }, text),
  );
  const columns = [...answers.values()].map((answer) => answer.node);
  byId("turns").append(element("section", {}, question, element("div", { className: "columns" }, columns)));
  return [...answers.values()];
}

function newAnswer({ label, fields }, newMessages, settings) {
  const seen = turnsAnsweredBy(label);
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const history = seen.flatMap((turn) => [...turn.messages, ...turn.answers.get(label).messages()]);
  const messages = [...system, ...history, ...newMessages];
  // In the history, a space that the template writes before each answer would otherwise stand twice.
  const body = { ...fields, messages, drop_first_space: true, ...settings.fields };
  const answered = turns.filter((turn) => [...turn.answers.values()].some((answer) => answer.isUsable));
  const note = seen.length < answered.length && `Sees ${seen.length} of ${answered.length} earlier turns.`;
  return new Answer(label, body, note);
}

function turnsAnsweredBy(label) {
  return turns.filter((turn) => turn.answers.get(label)?.isUsable);
}

function awaitsResults({ label }) {
  return turnsAnsweredBy(label).at(-1)?.answers.get(label).hasCalls;
}

function userMessage(text, images) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: parts };
}
