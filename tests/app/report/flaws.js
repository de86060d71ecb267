// What a reader would see wrong on the page: labels that overlap, and anything that is cut off.
() => {
  const flaws = [], box = element => element.getBoundingClientRect();
  if (document.documentElement.scrollWidth > innerWidth) flaws.push("the page scrolls sideways");
  for (const svg of document.querySelectorAll("figure svg")) {
    const frame = box(svg);
    const labels = [...svg.querySelectorAll("text")].filter(text => box(text).width);
    labels.forEach((text, i) => {
      const a = box(text), slack = a.height / 4;  // a line's box is taller than its letters
      if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - slack || a.bottom > frame.bottom + slack)
        flaws.push(`cut off: ${text.textContent}`);
      for (const other of labels.slice(i + 1)) {
        const b = box(other);
        if (Math.min(a.right, b.right) > Math.max(a.left, b.left) && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > slack)
          flaws.push(`overlap: ${text.textContent} and ${other.textContent}`);
      }
      const border = text.closest(".node")?.querySelector("ellipse, path");
      if (border && ![a.left, a.right].every(x =>
        border.isPointInFill(new DOMPoint(x, a.top + a.height / 2).matrixTransform(border.getScreenCTM().inverse()))))
        flaws.push(`outside its node: ${text.textContent}`);
    });
  }
  return flaws;
}
