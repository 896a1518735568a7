// What a snapshot adds to charts.js.
drawLonePoints()
sglscope.offerThemes(document.querySelector(".app"))
sglscope.followPointer(document.querySelector(".app"))

// A plot keeps its size on screen while the page is laid out for paper, so a picture stands in for it there.
addEventListener("beforeprint", () => {
  for (const view of Bokeh.index.roots) {
    const holder = view.el.closest(".plot")
    if (!holder) continue
    const { canvas } = view.export("png")
    canvas.removeAttribute("style")
    canvas.className = "on-paper"
    holder.parentNode.querySelector(".on-paper")?.remove()
    holder.after(canvas)
  }
})
