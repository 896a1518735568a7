// What the charts call, on the live page and in a snapshot: number formats, the time axis and the tooltip.
globalThis.sglscope ??= (() => {
  const three = (value) => String(Number(value.toPrecision(3)))

  function number(value) {
    for (const [size, suffix] of [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"]]) {
      if (Math.abs(value) >= size * 0.9995) return three(value / size) + suffix
    }
    return three(value)
  }

  function quantity(value, unit) {
    if (!Number.isFinite(value)) return "–"
    if (unit === "ratio") return `${Math.round(value * 100)}%`
    if (value === 0) return "0"
    if (unit === "ms") return quantity(value / 1000, "s")
    if (unit === "s") return value < 1 ? `${three(value * 1000)} ms` : `${number(value)} s`
    return unit.startsWith("GB") ? `${number(value)} ${unit}` : number(value)
  }

  // A zone is a list of [since, ahead of UTC, name], in milliseconds and in order.
  const offsetAt = (time, zone) => zone.findLast(([since]) => since <= time) ?? zone[0]
  const wallClock = (time, zone) => new Date(time + offsetAt(time, zone)[1])
  const DAY = 86_400_000
  const TICK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200]
    .map((seconds) => seconds * 1000)
    .concat([1, 2, 7, 14, 28, 56, 112].map((days) => days * DAY))

  // Ticks stand at round times of the zone's own clock, also on either side of a change to summer time.
  function timeTicks({ start, end }, zone) {
    const step = TICK_STEPS.find((step) => (end - start) / step <= (innerWidth < 720 ? 4 : 7)) ?? TICK_STEPS.at(-1)
    return zone.flatMap(([since, ahead], index) => {
      const [first, last] = [Math.max(start, since), Math.min(end, (zone[index + 1]?.[0] ?? Infinity) - 1)]
      const tick = Math.ceil((first + ahead) / step) * step - ahead
      const length = Math.min(Math.floor((last - tick) / step) + 1, 20)
      return Array.from({ length }, (_, place) => tick + place * step)
    })
  }

  function timeLabel(tick, ticks, zone) {
    const clock = wallClock(tick, zone)
    if (ticks.some((each) => each % 60_000)) return clock.toISOString().slice(11, 19)
    return clock % DAY ? clock.toISOString().slice(11, 16) : clock.toUTCString().slice(5, 11)
  }

  function latencyTicks({ start, end }) {
    const within = (mantissas) =>
      Array.from({ length: 10 }, (_, power) => mantissas.map((each) => each * 10 ** (power - 3)))
        .flat()
        .filter((tick) => tick >= start && tick <= end)
    const choices = [[1], [1, 3], [1, 2, 5], [1, 1.5, 2, 3, 5, 7], [1, 1.2, 1.4, 1.6, 1.8, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 9]]
    return choices.map(within).find((ticks) => ticks.length >= 3) ?? [start, end]
  }

  const pointer = { x: 0, y: 0, over: document.documentElement }
  const topOfHovered = () => pointer.over.getBoundingClientRect().top
  let tooltip, topWhenShown
  addEventListener("pointermove", (event) => {
    Object.assign(pointer, { x: event.clientX, y: event.clientY, over: event.composedPath()[0] })
  }, true)
  // A scroll event comes a frame late, so the tooltip is kept if it was already drawn for the new position.
  addEventListener("scroll", () => topOfHovered() === topWhenShown || hideTooltip(), true)

  // Text only ever enters as a text node, so no name from a server can become markup.
  function element(css, ...children) {
    const node = document.createElement("div")
    node.style.cssText = css
    node.append(...children)
    return node
  }

  function row(label, value, colour, dotted) {
    const line = `width:12px;border-top:3px ${dotted ? "dotted" : "solid"} ${colour ?? "transparent"}`
    const parts = [element(line), element("flex:1", label), element("font-weight:600;padding-left:12px", value)]
    return element("display:flex;align-items:center;gap:6px", ...parts)
  }

  function showTooltip(plot, time, rows) {
    hideTooltip()
    const { zone } = plot.x_range.tags[0]
    const when = `${wallClock(time, zone).toISOString().slice(0, 19).replace("T", " ")} ${offsetAt(time, zone)[2]}`
    tooltip = element(
      `position:fixed;z-index:9999;max-width:min(380px,90vw);padding:7px 10px;border:1px solid #394255;border-radius:8px;
       background:#1c222ef2;color:#eef1f6;box-shadow:0 6px 20px #0004;pointer-events:none;
       font:12px/1.5 Inter,system-ui,sans-serif;font-variant-numeric:tabular-nums`,
      element("color:#a4aebf;margin-bottom:2px", when),
      ...rows,
    )
    tooltip.role = "tooltip"
    document.body.append(tooltip)
    topWhenShown = topOfHovered()
    const { width, height } = tooltip.getBoundingClientRect()
    const fitsRight = pointer.x + 18 + width < document.documentElement.clientWidth
    tooltip.style.left = `${Math.max(4, fitsRight ? pointer.x + 18 : pointer.x - 18 - width)}px`
    tooltip.style.top = `${Math.max(4, Math.min(pointer.y - 20, innerHeight - height - 8))}px`
  }

  function hideTooltip() {
    tooltip?.remove()
  }

  function lineTooltip(event, { source, markers, rows, prefix, unit }) {
    const times = source.get("x")
    const step = Math.round((event.x - times[0]) / (times[1] - times[0] || 1))
    if (!(step >= 0 && step < times.length)) return hideTooltip()
    const at = (column) => source.get(prefix + column)[step]
    const lines = rows.map((spec) => {
      const [value, other] = [at(spec.column), spec.beside ? at(spec.beside) : NaN]
      // Shares are the steps between rounded levels, so that they add up to 100%.
      let text = quantity(spec.share ? (Math.round(100 * other) - Math.round(100 * value)) / 100 : value, unit)
      if (!spec.share && Number.isFinite(other)) text += `${spec.range ? " to " : " / "}${quantity(other, unit)}`
      const order = spec.label ? -2 : Number.isFinite(other) ? other : Number.isFinite(value) ? value : -1
      return { order, node: row(spec.label ?? source.tags[0][spec.slot], text, spec.colour, spec.dotted) }
    })
    const reach = (times.at(-1) - times[0]) / 100
    const near = (index) => Math.abs((markers.get("line_x")[index] || markers.get("pin_x")[index]) - event.x) < reach
    const notes = markers.get("text").filter((_, index) => near(index)).slice(0, 4)
    showTooltip(event.origin, times[step], [
      ...lines.sort((a, b) => b.order - a.order).map((line) => line.node),
      ...notes.map((note) => element("margin-top:3px;color:#f2c36b;overflow-wrap:anywhere", note)),
    ])
  }

  function heatTooltip(event, { source, names, unit }) {
    const [image] = source.get("image")
    const [height, width] = image.shape
    const [y, x] = [event.y, ((event.x - source.get("x")[0]) / source.get("dw")[0]) * width].map(Math.floor)
    if (!(y >= 0 && y < height && x >= 0 && x < width)) return hideTooltip()
    const level = image[y * width + x]
    const text = level === 255 ? "–" : unit === "ratio" ? `${level}%` : level === 254 ? "254+" : `${level}`
    showTooltip(event.origin, event.x, [row(names[y], text)])
  }

  function pointTooltip(event, { source, field }) {
    const { x_scale, y_scale } = Bokeh.index.find_one(event.origin).frame
    const [xs, ys] = [x_scale.v_compute(source.get("x")), y_scale.v_compute(source.get(field))]
    let [nearest, least] = [-1, 8]
    xs.forEach((x, index) => {
      const distance = Math.hypot(x - event.sx, ys[index] - event.sy)
      if (distance < least) [nearest, least] = [index, distance]
    })
    if (nearest < 0) return hideTooltip()
    const time = (name) => quantity(source.get(name)[nearest], "s")
    showTooltip(event.origin, source.get("x")[nearest], [row("First token", time("ttft_s")), row("Whole answer", time("e2e_s"))])
  }

  // While the pointer is a finger, phone.css covers each plot, so that a swipe scrolls. A tap is passed on as a hover.
  function followPointer(app) {
    const plotAt = (event) => event.target.closest(".plot")
    app.addEventListener("pointermove", (event) => {
      if (event.isTrusted) app.classList.toggle("has-mouse", event.pointerType === "mouse")
    })
    app.addEventListener("pointerdown", (event) => {
      if (event.pointerType === "touch") hideTooltip()
      if (plotAt(event)) gesturesIn(plotAt(event))?.forgetPress()
    })
    app.addEventListener("pointerup", ({ pointerType }) => pointerType === "mouse" && hideTooltip()) // A drag changes what is under it.
    app.addEventListener("click", (event) => {
      if (!event.target.matches(".plot")) return
      const { clientX, clientY } = event
      const hover = { clientX, clientY, isPrimary: true, pointerType: "mouse", composed: true, bubbles: true, view: window }
      gesturesIn(event.target)?.area.dispatchEvent(new PointerEvent("pointermove", hover))
    })
    addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip())
  }

  // The chosen theme is remembered if the browser allows local storage.
  function offerThemes(app) {
    const stored = (action) => {
      try {
        return action(localStorage)
      } catch {
        return null
      }
    }
    const notebook = () => ({ true: "light", false: "dark" })[document.body.dataset.jpThemeLight]
    const apply = (theme) => {
      app.dataset.theme = theme
      if (app.classList.contains("whole-page")) document.documentElement.style.colorScheme = theme
    }
    const first = notebook() ?? stored((storage) => storage.getItem("sglscope-theme"))
    if (first) apply(first)
    const followNotebook = new MutationObserver(() => apply(notebook()))
    followNotebook.observe(document.body, { attributeFilter: ["data-jp-theme-light"] })
    app.addEventListener("click", (event) => {
      if (!event.target.closest("[data-theme-switch]")) return
      const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"
      apply((app.dataset.theme ?? system) === "dark" ? "light" : "dark")
      stored((storage) => storage.setItem("sglscope-theme", app.dataset.theme))
    })
  }

  return { quantity, timeTicks, timeLabel, latencyTicks, lineTooltip, heatTooltip, pointTooltip, hideTooltip, followPointer, offerThemes }
})()
