// What every page shares. It runs before the first paint, so that a chosen theme does not flash.
"use strict";

const root = document.documentElement;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
  root.style.colorScheme = theme;
  if (theme === system) localStorage.removeItem("tokentape-theme");
  else localStorage.setItem("tokentape-theme", theme);
}

function dropEmptyFilters({ formData }) {
  const filled = [...formData].filter(([, value]) => value);
  for (const name of new Set(formData.keys())) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value);
}

async function saveReward(event) {
  event.preventDefault();
  const form = event.target;
  const [input, output] = [form.querySelector("input"), form.querySelector("output")];
  const typed = input.value.trim();
  const reward = typed === "" ? null : Number(typed);
  if (typed !== "" && !(DECIMAL.test(typed) && Number.isFinite(reward))) {
    output.value = "Not saved: write a number with a decimal point, such as 0.5.";
    return;
  }
  output.value = "Saving…";
  try {
    // From the origin, since fetch refuses a page address that holds the admin key.
    const response = await fetch(location.origin + form.dataset.url, {
      method: "PATCH",
      headers: { "content-type": "application/json", "if-match": "*" },
      body: JSON.stringify({ reward }),
    });
    if (response.status === 412) throw new Error("this trajectory has been deleted.");
    if (!response.ok) throw new Error((await response.json()).error.message);
    input.defaultValue = typed;
    output.value = reward === null ? "Removed." : "Saved.";
  } catch (error) {
    output.value = `Not saved: ${error.message}`;
  }
}

addEventListener("DOMContentLoaded", () => {
  document.querySelector("#theme").addEventListener("click", switchTheme);
  document.querySelector(".filters")?.addEventListener("formdata", dropEmptyFilters);
  const current = document.querySelector(".tree [aria-current]");
  const tree = current?.closest(".tree");
  tree?.scrollBy(0, current.getBoundingClientRect().bottom - tree.getBoundingClientRect().bottom + 10);
  const reward = document.querySelector("#reward");
  reward?.addEventListener("submit", saveReward);
  reward?.addEventListener("input", () => (reward.querySelector("output").value = "Not saved yet."));
});
// After Back, a browser would put back what was typed, as if it were stored.
addEventListener("pageshow", () => document.querySelector("#reward")?.reset());
// Last, since a browser that blocks storage throws here.
root.style.colorScheme = localStorage.getItem("tokentape-theme") ?? "";
