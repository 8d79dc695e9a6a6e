// On a phone, a table that is too wide is shown as one card for each row, with the column headings as labels.
const phone = matchMedia("(max-width: 46em)");

for (const table of document.querySelectorAll("article .table-wrapper > table:has(thead)")) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
  for (const cell of table.querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex];

  const wrapper = table.parentElement;
  const fit = () => {
    table.classList.remove("cards");
    table.classList.toggle("cards", phone.matches && wrapper.scrollWidth > wrapper.clientWidth);
  };
  addEventListener("resize", fit);
  fit();
}
