// The error page's box, which finds the entries whose quoted message is in a paste, and the search page's pointer to it.
// The patterns are the page's own quotes, in which "..." stands for what varies. Each line of an entry's first block is
// a quote. A paste is only ever searched with indexOf and with regular expressions that cannot backtrack far, so the
// time is linear in its length.
(() => {
  const LONGEST_GAP = 2000; // characters that one "..." may stand for
  const TELLING = 24; // characters of a quote that are unlikely to be in a paste by chance
  const DISTINCT = 12; // fixed characters that identify a whole message without its exception's name
  const SHORTEST_PASTE = 6;
  const EXCEPTION = /^\w+(Error|Exception):/;
  const STOCK_PHRASES = /^\w+(Error|Exception):|\[Errno 2\] No such file or directory: '|object has no attribute/g;
  const COLOUR = /(\x1b|\^\[)?\[[\d;]{1,20}m/g;
  const TIME = /^\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}Z?\]? /;
  const RANK = /^ {0,4}([\w.-]{0,30}\d: |\[\w{1,20}\]: ?){1,3}/; // such as "3: ", "node-1: " or "[rank3]: "

  // Leaves out what differs between two printings of one message: line breaks, spaces, escapes, case, numbers, and the
  // double quotes that Python puts around a path with an apostrophe in it.
  const squeeze = (text) =>
    text
      .replace(/[\s\\]+/g, "")
      .toLowerCase()
      .replace(/\d+(\.\d+)?(e-\d+)?/g, "0")
      .replace(/directory:"([^"]*)"/g, (_, path) => `directory:'${path.replaceAll("'", "")}'`);

  // Puts each rank's lines together, without their prefixes. A line with no prefix continues the one before it.
  function untangle(paste) {
    const linesOf = new Map();
    let rank = "";
    for (const stamped of paste.replace(COLOUR, "").split("\n")) {
      const line = stamped.replace(TIME, "");
      const prefix = line.match(RANK)?.[0] ?? "";
      rank = prefix.trim() || rank;
      if (!linesOf.has(rank)) linesOf.set(rank, []);
      linesOf.get(rank).push(line.slice(prefix.length).replace(TIME, ""));
    }
    return [...linesOf.values()].flat().join("\n");
  }

  const fixedParts = (quote) => quote.split("...").map(squeeze).filter(Boolean);
  const fixedLength = (quote) => fixedParts(quote).join("").length;

  // Whether the parts are in the text, in order and close together.
  function occurs(parts, text) {
    const found = parts.map(() => -1); // these places only move forward
    for (let start = text.indexOf(parts[0]); start >= 0; start = text.indexOf(parts[0], start + 1)) {
      let end = start + parts[0].length;
      let next = 1;
      for (; next < parts.length; next++) {
        if (found[next] < end) found[next] = text.indexOf(parts[next], end);
        if (found[next] < 0) return false;
        const isPath = parts[next - 1].endsWith("'"); // which ends at the closing quote
        if (found[next] > (isPath ? text.indexOf("'", end) : end + LONGEST_GAP)) break;
        end = found[next] + parts[next].length;
      }
      if (next === parts.length) return true;
    }
    return false;
  }

  // The longest run of a quote's words that is in the text and says enough, or "". Python says its stock phrases about
  // anything, so they count only in a run that goes on beyond them, up to a "..." or the end.
  function longestRun(quote, text) {
    const split = (line) => line.replaceAll("...", " ... ").trim().split(/\s+/);
    const words = split(quote);
    const ownWords = split(quote.replace(STOCK_PHRASES, (phrase) => phrase.replace(/\S+/g, "...")));
    let longest = "";
    for (let start = 0, end = 1; end <= words.length; end++) {
      if (words[end - 1] === "...") continue;
      const run = (list) => list.slice(start, end).join(" ");
      while (start < end && !occurs(fixedParts(run(words)), text)) start++;
      const stockCounts = ownWords[end - 1] !== "..." && (words[end] ?? "...") === "...";
      const saysEnough = fixedLength(run(stockCounts ? words : ownWords)) >= TELLING;
      if (saysEnough && run(words).length > longest.length) longest = run(words);
    }
    return longest;
  }

  // Logs often lose the exception's name, so it is needed only where little else is fixed.
  function wholeMessage(quote, text) {
    const rest = quote.replace(EXCEPTION, "");
    return occurs(fixedParts(fixedLength(rest) >= DISTINCT ? rest : quote), text) ? quote : "";
  }

  function pieceOfMessage(quote, text) {
    if (quote.startsWith("...")) return ""; // a frame and a common message say enough only together
    const isAllOfThePaste = text.length >= SHORTEST_PASTE && fixedParts(quote).some((part) => part.includes(text));
    return isAllOfThePaste ? text : longestRun(quote, text);
  }

  // The sections that match, each once. The more fixed text a match has, the earlier it comes.
  function find(quotes, paste) {
    const text = squeeze(untangle(paste));
    const by = (match) =>
      quotes.map(({ section, quote }) => ({ section, size: fixedLength(match(quote, text)) })).filter((m) => m.size);
    const whole = by(wholeMessage);
    const found = (whole.length ? whole : by(pieceOfMessage)).sort((a, b) => b.size - a.size);
    return { isWhole: whole.length > 0, matches: [...new Set(found.map(({ section }) => section))] };
  }

  function element(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  const title = (section) => section.querySelector("h2, h3").textContent.replace(/¶$/, "");
  const fullTitle = (section) => `${title(section)} (${title(section.parentElement)})`;

  // A copy of an entry, to show under the box. Only the best match starts open.
  function copyOf(section, place) {
    const copy = section.cloneNode(true);
    copy.querySelector("h3").remove();
    for (const node of copy.querySelectorAll("[id]")) node.removeAttribute("id");
    const link = element("p", {}, element("a", { href: `#${section.id}` }, "Go to this entry"));
    return element("details", { open: place === 0 }, element("summary", {}, fullTitle(section)), ...copy.children, link);
  }

  function announcement({ isWhole, matches }) {
    if (!matches.length) return "No entry matches.";
    const best = fullTitle(matches[0]);
    const how = isWhole ? "" : " in part";
    if (matches.length === 1) return `1 entry matches${how}: ${best}.`;
    return `${matches.length} entries match${how}. The best is: ${best}.`;
  }

  function startBox(finder) {
    const box = finder.querySelector("textarea");
    const status = finder.querySelector("[role=status]");
    const quotes = [...document.querySelectorAll("article section:has(> h3)")].flatMap((section) => {
      const lines = section.querySelector(".highlight-text pre").textContent.trim().split("\n");
      return lines.map((quote) => ({ section, quote }));
    });
    const show = () => {
      const isEmpty = !box.value.trim();
      const result = find(quotes, box.value);
      status.textContent = isEmpty ? "What you paste stays in this page." : announcement(result);
      finder.querySelector(".advice").hidden = isEmpty || result.matches.length > 0;
      finder.querySelector(".matches").replaceChildren(...result.matches.map(copyOf));
    };
    const fromAddress = () => new URLSearchParams(location.hash.slice(1)).get("paste") ?? "";

    let pause; // so that a screen reader is not interrupted at every key
    box.addEventListener("input", () => {
      clearTimeout(pause);
      pause = setTimeout(show, 200);
    });
    addEventListener("pageshow", () => {
      box.value ||= fromAddress(); // after Back, the browser has put the reader's paste in again
      show();
    });
    addEventListener("hashchange", () => {
      if (!fromAddress()) return;
      box.value = fromAddress();
      show();
    });
    finder.hidden = false;
  }

  // Search wants every word to be on one page, which a message with the reader's own paths in it never is.
  function pointToBox() {
    const paste = new URLSearchParams(location.search).get("q") ?? "";
    const page = `${document.documentElement.dataset.content_root}reference/errors.html`;
    const link = element("a", { href: `${page}#${new URLSearchParams({ paste })}` }, "Look it up on the error page");
    const text = ["Is this an error message? ", link, ", which ignores your own paths and keys."];
    document.querySelector(".search-summary")?.after(element("p", { id: "error-pointer" }, ...text));
  }

  const finder = document.getElementById("error-finder");
  if (finder) startBox(finder);
  if (document.getElementById("search-results")) addEventListener("load", pointToBox); // when Sphinx has begun its list
})();
