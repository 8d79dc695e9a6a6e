// Describes what is wrong with the layout of the page's article. On a phone, code and formulas may scroll sideways.
(onPhone) => {
  const article = document.querySelector("article");
  const name = (node) => `<${node.localName}> ${(node.alt || node.textContent).trim().slice(0, 60)}`;
  const shown = (selector) =>
    [...article.querySelectorAll(selector)].filter((node) => node.checkVisibility() && node.getBoundingClientRect().width > 1);
  const faults = [];
  for (const details of article.querySelectorAll("details")) details.open = true;

  if (document.documentElement.scrollWidth > innerWidth) faults.push("clipped: the page is wider than the window");
  const edge = article.getBoundingClientRect().right + 16; // the theme lets signatures stand out a little
  for (const node of shown("*:not(svg *)")) {
    if (onPhone && node.closest("div.highlight, .output_area, math, #explorer .overlaps")) continue;
    const { overflowX, overflowY } = getComputedStyle(node);
    const hidesPart =
      (overflowX !== "visible" && node.scrollWidth > node.clientWidth + 1) ||
      (overflowY === "hidden" && node.scrollHeight > node.clientHeight + 1);
    if (hidesPart || node.getBoundingClientRect().right > edge) faults.push(`clipped: ${name(node)}`);
  }

  const blocks = shown("h1, h2, h3, h4, p, dt, pre, img, table, figcaption, select, textarea, button:not(.copybtn)")
    .filter((node) => getComputedStyle(node).display !== "inline" || node.localName === "img")
    .filter((node) => !node.matches(".sphx-glr-thumbcontainer p")) // an invisible link that covers its thumbnail
    .map((node) => [node, node.getBoundingClientRect()]);
  blocks.forEach(([one, a], index) => {
    for (const [other, b] of blocks.slice(index + 1)) {
      const width = Math.min(a.right, b.right) - Math.max(a.left, b.left);
      const height = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
      if (width > 1 && height > 1 && !one.contains(other)) faults.push(`overlap: ${name(one)} and ${name(other)}`);
    }
  });

  const texts = document.createTreeWalker(article, NodeFilter.SHOW_TEXT);
  const range = new Range();
  while (texts.nextNode()) {
    for (const flag of texts.currentNode.data.matchAll(/(?<![\w-])--[a-z][\w-]*/g)) {
      range.setStart(texts.currentNode, flag.index);
      range.setEnd(texts.currentNode, flag.index + flag[0].length);
      const parts = [...range.getClientRects()].filter((part) => part.width);
      const fits = parts.reduce((sum, part) => sum + part.width, 0) < article.clientWidth * 0.8;
      if (parts.length > 1 && fits) faults.push(`broken flag: ${flag[0]}`);
    }
  }

  for (const line of shown("div.highlight .line, div.highlight pre:not(:has(.line))")) {
    if (getComputedStyle(line).whiteSpace === "pre") continue;
    range.selectNodeContents(line);
    const [first, ...rest] = [...range.getClientRects()].filter((part) => part.width);
    const continued = rest.filter((part) => part.top > first.top + first.height / 2);
    if (continued.some((part) => part.left < first.left + 10)) faults.push(`wraps to column 0: ${name(line)}`);
  }
  return faults;
}
