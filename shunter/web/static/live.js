// Keeps a page current by fetching it again and changing only what differs, so that focus, typing and selection stay.
"use strict";

const EVERY_MS = 1500;

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
  if (shown.nodeType !== Node.ELEMENT_NODE) return void (shown.nodeValue = fresh.nodeValue);
  if (shown.hasAttribute("data-still")) return;
  // Replace a control whose meaning changed, so that it loses focus and a key press cannot trigger the wrong action.
  if (shown.matches("form, button, option, [type=checkbox]") && ["action", "value"].some((name) => shown.getAttribute(name) !== fresh.getAttribute(name))) {
    return shown.replaceWith(fresh);
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, place) => (old[place] ? update(old[place], child) : shown.append(child)));
  old.slice(wanted.length).forEach((child) => child.remove());
}

async function refresh() {
  const main = document.querySelector("main[data-live]");
  if (!main) return;
  let current = true;
  if (!document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10_000) });
      if (response.status === 401) return location.reload();
      current = response.ok;
      if (current) update(main, new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main"));
    } catch {
      current = false;
    }
  }
  document.getElementById("offline").hidden = current;
  setTimeout(refresh, EVERY_MS);
}

setTimeout(refresh, EVERY_MS / 3);
