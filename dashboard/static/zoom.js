// Runs when a user pans, zooms or resets a live plot. Each update from Python sets the ranges anew, so this puts the user's back.
for (const range of [cb_obj.origin.x_range, cb_obj.origin.y_range]) {
  if (!("sglscopeZoom" in range)) {
    const restore = () => {
      const wasSetAnew = range.start === range.reset_start || range.end === range.reset_end
      if (range.sglscopeZoom && wasSetAnew) range.setv(range.sglscopeZoom)
    }
    range.change.connect(() => queueMicrotask(restore))
  }
  const { start, end } = range
  const follows = cb_obj.event_name === "reset" || (start === range.reset_start && end === range.reset_end)
  range.sglscopeZoom = follows ? null : { start, end }
}
