"use strict";
// Ids, fields and messages are data: they are inserted as text nodes, never as markup.

const PAGE_ROWS = 25;
const getById = (id) => document.getElementById(id);
const selectAll = (selector) => [...document.querySelectorAll(selector)];

// Escapes characters that are invisible or that reorder the adjacent text.
const escapeInvisible = (text) =>
  text.replace(/[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}\u200b\ufeff]/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean).map((child) => (typeof child === "string" ? escapeInvisible(child) : child)));
  return node;
}

function readFinding([id, kind, outcome, index, shard, routing, changed, sourceStamp, indexStamp, fields, moreFields, detail]) {
  const location = [index, shard === null ? null : `shard ${shard}`].filter(Boolean).join(", ");
  const difference = [...fields.map(([name]) => name), detail ?? ""].join(" ");
  const text = [id, kind, outcome, `${location};`, routing, changed, ...fields.flat(), detail].join("\n").toLowerCase();
  return { id, kind, outcome, location, routing, changed: changed ?? "", sourceStamp, indexStamp, fields, moreFields, detail, difference, text };
}

function drawFinding(finding) {
  const { fields, moreFields, sourceStamp, indexStamp } = finding;
  const formatSides = (source, index) => `source ${source ?? "absent"}, index ${index ?? "absent"}`;
  const drawField = ([name, ...values]) =>
    values.length ? createElement("div", "", createElement("code", "", name), ` ${formatSides(...values)}`) : createElement("code", "", name);
  return createElement(
    "tr", "",
    createElement("td", "id", createElement("bdi", "", finding.id)),
    createElement("td", "", createElement("span", `tag ${finding.kind}`, finding.kind)),
    createElement("td", `outcome ${finding.outcome}`, finding.outcome),
    createElement("td", "time", finding.changed.replace("T", " ").replace(/\.\d+Z$/, "")),
    createElement("td", "", finding.location, finding.routing && createElement("small", "", `routing ${finding.routing}`)),
    createElement(
      "td", "difference",
      ...fields.map(drawField),
      moreFields && `and ${moreFields} more`,
      sourceStamp && indexStamp && sourceStamp !== indexStamp && createElement("small", "", `stamp: ${formatSides(sourceStamp, indexStamp)}`),
      finding.detail && createElement("small", "", finding.detail),
    ),
  );
}

// "shard 1" is one search term, and does not match shard 12. FIRST..LAST is a range of change times, which may be prefixes.
function buildPredicate(word) {
  const [, first, last] = word.toUpperCase().match(/^(\d{4}-\d\d-\S+)\.\.(\d{4}-\d\d-\S+)$/) ?? [];
  if (first) return ({ changed }) => first <= changed && changed.slice(0, last.length) <= last;
  const needle = /^shard \d/.test(word) ? `${word};` : word;
  return ({ text }) => text.includes(needle);
}

function startTable(findings) {
  const [search, outcome, kindButtons] = [getById("search"), getById("outcome"), selectAll("#kinds button")];
  const { compare } = new Intl.Collator("en", { numeric: true });
  let page = 0;

  function listMatches() {
    const tests = (search.value.toLowerCase().match(/shard \d+\b|\S+/g) ?? []).map(buildPredicate);
    const kinds = kindButtons.filter((button) => button.getAttribute("aria-pressed") === "true").map((button) => button.value);
    return findings.filter(
      (finding) =>
        (!kinds.length || kinds.includes(finding.kind)) &&
        (!outcome.value || outcome.value === finding.outcome) &&
        tests.every((test) => test(finding)),
    );
  }

  function drawPage(newPage = 0) {
    page = newPage;
    const [found, first] = [listMatches(), page * PAGE_ROWS];
    const shown = found.slice(first, first + PAGE_ROWS);
    const [from, to, total] = [first + 1, first + shown.length, found.length].map((number) => number.toLocaleString("en"));
    document.querySelector(".findings tbody").replaceChildren(...shown.map(drawFinding));
    getById("range").textContent = shown.length ? `${from} to ${to} of ${total}` : "No finding in this table matches.";
    getById("previous").disabled = page === 0;
    getById("next-page").disabled = first + PAGE_ROWS >= found.length;
  }

  function sortBy(button, sign) {
    selectAll(".findings th").forEach((header) => header.removeAttribute("aria-sort"));
    button.parentNode.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    findings.sort((a, b) => sign * compare(a[button.value], b[button.value]) || compare(a.id, b.id));
    drawPage();
  }

  search.oninput = outcome.onchange = () => drawPage();
  getById("previous").onclick = () => drawPage(page - 1);
  getById("next-page").onclick = () => drawPage(page + 1);
  for (const button of kindButtons) {
    button.onclick = () => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      drawPage();
    };
  }
  for (const button of selectAll(".findings th button")) {
    button.onclick = () => sortBy(button, button.parentNode.getAttribute("aria-sort") === "ascending" ? -1 : 1);
  }
  for (const link of selectAll("a[data-search]")) {
    link.onclick = () => {
      // An ellipsis marks truncated text.
      [search.value, outcome.value] = [link.dataset.search.replace(/…$/, "").replace(/\s/g, " "), ""];
      kindButtons.forEach((button) => button.setAttribute("aria-pressed", link.dataset.kinds.split(" ").includes(button.value)));
      drawPage();
    };
  }
  getById("table").hidden = false;
  const isDated = findings.some((finding) => finding.changed);
  sortBy(document.querySelector(`th [value=${isDated ? "changed" : "id"}]`), isDated ? -1 : 1);
}

if (getById("table")) startTable(JSON.parse(getById("rows").textContent).map(readFinding));

if (getById("copy") && navigator.clipboard) {
  getById("copy").hidden = false;
  getById("copy").onclick = async () => {
    await navigator.clipboard.writeText(getById("next").textContent);
    getById("copy").textContent = "Copied";
  };
}
