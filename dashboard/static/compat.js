// Every use of a private name of Panel's or Bokeh's JavaScript.

// In a notebook Panel sends every change back to the kernel, in batches, even those that the kernel made. Python drops a
// whole batch, clicks and all, if it cannot decode one echo or no longer has its plot. So it is sent only what the
// browser did, and nothing about our plots but messages. The output's other widgets keep all of their changes.
const pagesOfLink = new WeakMap()
function dropNotebookEchoes(page) {
  const link = page.document.roots().find((root) => root.type.endsWith(".CommManager"))
  if (!link) return
  if (pagesOfLink.has(link)) return void pagesOfLink.get(link).add(page)
  const [pages, ours, forward] = [new Set([page]), new WeakSet(), link._document_changed.bind(link)]
  pagesOfLink.set(link, pages)
  const isOurs = (model) => {
    if (!ours.has(model)) for (const each of pages) each.references().forEach((part) => ours.add(part))
    return ours.has(model)
  }
  link._document_changed = (event) => {
    if (event.kind === "MessageSent" || (event.sync && !isOurs(event.model))) forward(event)
    // Making a patch marks new models as known to the kernel. Otherwise Bokeh would send them back whole.
    else if (!event.sync && [event.value].flat(2).some((each) => each?.references)) {
      link.document.create_json_patch([])
    }
  }
}

// The element on which a plot listens for the pointer, with Bokeh's reader of its gestures.
function gesturesIn(holder) {
  const plot = [...Bokeh.index.all_views()].find((view) => view.canvas_view && holder.contains(view.el))
  const gestures = plot?.canvas_view.ui_event_bus.ui_gestures
  // Bokeh takes 300 ms at rest for a long press, and then ignores the drag that follows.
  return gestures && { area: gestures.hit_area, forgetPress: () => gestures._cancel_timeout() }
}

// Bokeh draws nothing of a line's point that has a gap on both sides, such as a short burst in a long window.
function drawLonePoints() {
  const line = Bokeh.Models.get("Line").prototype.default_view.prototype
  const paint = line._paint
  if (paint.drawsLonePoints) return
  line._paint = function (context, indices, data) {
    paint.call(this, context, indices, data)
    const { sx, sy } = this
    if (data || !this.parent.plot_view.model.x_range.tags[0]?.zone) return // It is not one of the page's plots.
    const isKnown = (index) => Number.isFinite(sy[index])
    context.beginPath()
    for (const index of indices) {
      if (isKnown(index) && !isKnown(index - 1) && !isKnown(index + 1)) context.rect(sx[index] - 0.75, sy[index] - 0.75, 1.5, 1.5)
    }
    this.visuals.line.apply(context)
  }
  line._paint.drawsLonePoints = true
}
