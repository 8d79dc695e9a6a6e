// Enlarge a figure on a click, or on Enter or Space. Its button, any other click or Escape closes it again.
for (const image of document.querySelectorAll("article img")) {
  if (image.closest(".sphx-glr-thumbcontainer, a:not(.image-reference)")) continue;
  image.classList.add("enlargeable");
  image.tabIndex = 0;
  image.setAttribute("role", "button");

  const enlarge = (event) => {
    event.preventDefault();
    const dialog = Object.assign(document.createElement("dialog"), { className: "enlarged", ariaLabel: image.alt });
    dialog.append(Object.assign(document.createElement("button"), { textContent: "Close" }));
    dialog.append(Object.assign(new Image(), { src: image.currentSrc, alt: image.alt }));
    dialog.addEventListener("click", () => dialog.close());
    // Sphinx takes Escape for clearing search highlights, which would keep the dialog open.
    dialog.addEventListener("keydown", (key) => key.stopPropagation());
    dialog.addEventListener("close", () => dialog.remove());
    document.body.append(dialog);
    dialog.showModal();
  };
  image.addEventListener("click", enlarge);
  image.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && enlarge(event));
}
