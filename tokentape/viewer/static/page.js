// What every page shares. It runs before the first paint, so that a chosen theme does not flash.
"use strict";

const root = document.documentElement;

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
  const reward = input.value === "" ? null : input.valueAsNumber;
  output.value = "Saving…";
  try {
    // From the origin, since fetch refuses a page address that holds the admin key.
    const response = await fetch(location.origin + form.dataset.url, {
      method: "PATCH",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ reward }),
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    output.value = reward === null ? "Removed." : "Saved.";
  } catch (error) {
    output.value = `Not saved: ${error.message}`;
  }
}

addEventListener("DOMContentLoaded", () => {
  document.querySelector("#theme").addEventListener("click", switchTheme);
  document.querySelector(".filters")?.addEventListener("formdata", dropEmptyFilters);
  const reward = document.querySelector("#reward");
  reward?.addEventListener("submit", saveReward);
  reward?.addEventListener("input", () => (reward.querySelector("output").value = ""));
});
// Last, since a browser that blocks storage throws here.
root.style.colorScheme = localStorage.getItem("tokentape-theme") ?? "";
