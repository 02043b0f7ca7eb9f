// The server searches a large batch for only a moment at a time. This goes on until the page is full.
"use strict";

async function searchOn() {
  const rows = document.querySelector("#rows tbody");
  let link;
  while (rows.rows.length < rows.dataset.size && (link = document.querySelector("[data-search-on]"))) {
    const response = await fetch(link.href);
    if (!response.ok) return;
    const more = new DOMParser().parseFromString(await response.text(), "text/html");
    rows.append(...more.querySelectorAll("#rows tbody tr"));
    document.getElementById("paging").replaceWith(more.getElementById("paging"));
  }
}

// Empty filters stay out of the address.
document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

searchOn();
