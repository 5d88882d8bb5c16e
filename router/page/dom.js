// Elements and numbers. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function meter(shares, className = "") {
  const parts = shares.map((share) => {
    const part = make("i", "");
    part.style.width = percent(share);
    return part;
  });
  return make("span", `meter ${className}`, ...parts);
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (value) => Math.round(value).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const rounded = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export function duration(seconds) {
  return seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`;
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log(Math.max(bytes, 1)) / Math.log(1024)));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
