// Operates the page in the frame like a user. `browser.rs` reads the observations from the title.
function inspectPage(frame) {
  const page = frame.contentDocument;
  const selectAll = (selector) => [...page.querySelectorAll(selector)];
  const getIds = () => selectAll("td.id").map((cell) => cell.textContent);
  const getRange = () => page.getElementById("range").textContent;
  const click = (selector) => page.querySelector(selector).click();
  const setValue = (id, value, event) => {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event(event));
  };
  const search = (text) => setValue("search", text, "input");
  const observed = {
    background: getComputedStyle(page.body).backgroundColor,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    ids: getIds(),
  };
  if (page.getElementById("search")) {
    observed.first = getRange();
    click("#next-page");
    observed.second = getRange();
    click("th [value=id]");
    observed.ascending = (search("sku"), getIds().slice(0, 3));
    click("th [value=id]");
    observed.descending = getIds().slice(0, 3);
    observed.searched = (search("SKU-12 price"), getIds());
    observed.shard = (search("shard 1"), getRange());
    observed.nothing = (search("no such thing"), getRange());
    observed.failed = (search(""), setValue("outcome", "failed", "change"), getIds().sort());
    observed.missing = (setValue("outcome", "", "change"), click("#kinds [value=missing]"), getRange());
    observed.cause = (click(".causes [data-kinds~=stale]"), getRange());
    observed.bar = (click(".bar[data-kinds=mismatched]"), getRange());
    observed.overflows ||= page.documentElement.scrollWidth > page.documentElement.clientWidth;
    observed.version = page.querySelector("tbody").textContent.includes("source 9223372036854775807");
  }
  selectAll("a, td, div").forEach((node) => node.dispatchEvent(new Event("mouseover")));
  observed.hacked = Boolean(frame.contentWindow.hacked) || selectAll("img").length > 0;
  observed.requests = frame.contentWindow.performance.getEntriesByType("resource").length;
  return observed;
}

onload = () => {
  try {
    document.title = encodeURIComponent(JSON.stringify(inspectPage(document.querySelector("iframe"))));
  } catch (error) {
    document.title = encodeURIComponent(JSON.stringify({ error: error.stack }));
  }
};
