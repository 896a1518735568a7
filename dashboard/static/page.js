// The live page. The server sends each region as HTML; clicks go back as changes to the URL's query.
const REGIONS = ["bar", "pulse", "lead", "cards", "tables", "details"]
const ACKNOWLEDGE_EVERY = 4
const STALE_AFTER_MS = 4000
const TYPING_MS = 200
const pages = new WeakMap()

class Page {
  constructor(model, host) {
    this.model = model
    this.content = model.content
    this.ownsWindow = "sglscope" in document.body.dataset
    this.app = document.createElement("div")
    this.app.className = this.ownsWindow ? "app whole-page" : model.is_part ? "app part" : "app"
    this.isLeftOver = !this.ownsWindow && wasShownBeforeReload(model.content.id)
    this.app.innerHTML = `<div class="head"><div data-region="bar"></div><p class="banner" role="alert" hidden></p></div>
      <main>${REGIONS.slice(2).map((name) => `<div data-region="${name}"></div>`).join("")}</main>`
    this.alert = this.app.querySelector("[role=alert]")
    this.heardAt = Date.now()
    sglscope.offerThemes(this.app)
    this.listen()
    this.follow()
    // Panel empties the host while it swaps the plots, which would scroll the page to its top.
    new ResizeObserver(() => this.app.isConnected && (host.style.minHeight = `${this.app.offsetHeight}px`)).observe(this.app)
    this.watchdog = setInterval(() => {
      const waiting = this.model.live && this.content.beat === 0 // a notebook can drop the first acknowledgement
      if (waiting) this.acknowledge()
      this.checkContact()
    }, 1000)
  }

  listen() {
    const { app } = this
    app.addEventListener("click", (event) => {
      const { set: change, reveal } = event.target.closest("[data-set]")?.dataset ?? {}
      this.reveal = reveal
      if (event.target.closest("[data-reset]")) this.send({ query: "" })
      if (change !== undefined) this.send({ change })
      for (const menu of app.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target) && !change
    })
    app.addEventListener("pointermove", ({ target }) => {
      const body = target.closest("tbody")
      const region = body?.closest("[data-region]").dataset.region
      if (body) holdOrder(body, () => this.paint(region))
    })
    app.addEventListener("change", ({ target }) => {
      const { choose, also = "" } = target.dataset
      if (choose) this.send({ change: `${choose}=${encodeURIComponent(target.value)}&${also}` })
    })
    app.addEventListener("input", ({ target }) => {
      if (!("live" in target.dataset)) return
      clearTimeout(this.typing)
      this.typing = setTimeout(() => this.send({ change: `${target.name}=${encodeURIComponent(target.value)}` }), TYPING_MS)
    })
    app.addEventListener("submit", (event) => {
      event.preventDefault()
      const form = event.target
      const fields = new URLSearchParams(new FormData(form))
      if (form.dataset.download) window.open(`${form.dataset.download}?${this.content.query}&${fields}`, "_self")
      else this.send({ [form.dataset.send]: String(fields) })
      if (form.dataset.send && !form.querySelector("[data-live]")) form.reset()
      form.closest(".menu")?.removeAttribute("open")
    })
    document.addEventListener("visibilitychange", () => {
      this.heardAt = Date.now()
      if (!document.hidden) this.acknowledge()
    })
    if (this.ownsWindow) addEventListener("popstate", () => this.send({ query: location.search.slice(1) }))
  }

  send(message) {
    sglscope.hideTooltip()
    releaseOrder()
    this.model.send_msg(message)
  }

  follow() {
    const { content } = this
    const watch = (name, action) => content.properties[name].change.connect(action)
    for (const region of REGIONS) {
      this.paint(region)
      watch(region, () => this.paint(region))
    }
    watch("query", () => this.showQuery())
    watch("beat", () => {
      this.heardAt = Date.now()
      this.checkContact()
      // The server stops sending without acknowledgements, so a hidden or slow page costs nothing and builds no backlog.
      if (content.beat % ACKNOWLEDGE_EVERY === 0 && !document.hidden) this.acknowledge()
    })
    this.acknowledge()
  }

  acknowledge() {
    this.model.send_msg({ seen: this.content.beat })
  }

  // Panel renders again whenever the plots are replaced.
  placePlots() {
    const slots = this.app.querySelectorAll("[data-plot]")
    this.model.get_child("plots").forEach((plot, index) => slots[index]?.replaceChildren(plot))
    this.model.on("remove", () => clearInterval(this.watchdog))
  }

  paint(region) {
    const wanted = document.createElement("template")
    wanted.innerHTML = this.content[region]
    const node = this.app.querySelector(`[data-region="${region}"]`)
    offerBrowserZone(wanted.content.querySelector("[data-zones]"))
    if (node) morph(node, wanted.content)
    const revealed = this.reveal && node?.querySelector(this.reveal)
    if (revealed) {
      this.reveal = null
      revealed.scrollIntoView({ block: "center" })
    }
    if (region === "bar") this.paint("pulse")
  }

  showQuery() {
    const { query } = this.content
    if (this.ownsWindow && query !== location.search.slice(1)) {
      history.pushState(null, "", query ? `?${query}` : location.pathname)
    }
  }

  async checkContact() {
    const silence = Date.now() - this.heardAt
    const stale = this.model.live && !document.hidden && silence > STALE_AFTER_MS
    this.app.classList.toggle("stale", stale)
    this.alert.hidden = !stale
    if (!stale) return
    const next = this.ownsWindow ? "Reconnecting…" : "If no cell is running, run this one again, or reload the app."
    this.alert.textContent = this.isLeftOver
      ? "The browser was reloaded, which cut this output off from the kernel. Run this cell again."
      : `No contact with sglscope for ${Math.round(silence / 1000)} s, so this page is out of date. ${next}`
    if (!this.ownsWindow || this.probing) return
    this.probing = true
    const reply = await fetch("healthz", { signal: AbortSignal.timeout(3000) }).catch(() => null)
    // If the server was only held up, its updates are about to arrive.
    if (reply?.ok) await new Promise((resolve) => setTimeout(resolve, 1000))
    if (reply?.ok && Date.now() - this.heardAt > STALE_AFTER_MS) location.reload()
    else this.probing = false
  }
}

// A notebook restores its outputs after a reload, but not their connections to the kernel.
function wasShownBeforeReload(id) {
  const [key, thisLoad] = [`sglscope-output-${id}`, String(performance.timeOrigin)]
  try {
    if (!sessionStorage.getItem(key)) sessionStorage.setItem(key, thisLoad)
    return sessionStorage.getItem(key) !== thisLoad
  } catch {
    return false
  }
}

// Only the browser knows its zone, so its button is added here.
function offerBrowserZone(zones) {
  const name = Intl.DateTimeFormat().resolvedOptions().timeZone
  if (!zones || !name || [...zones.children].some((button) => button.textContent === name)) return
  const button = Object.assign(zones.firstElementChild.cloneNode(), { textContent: name, ariaPressed: "false" })
  button.dataset.set = `tz=${encodeURIComponent(name)}`
  zones.append(button)
}

export function render({ model, el, view }) {
  if (!pages.has(view)) {
    dropNotebookEchoes(view.model.document)
    pages.set(view, new Page(model, el))
  }
  const page = pages.get(view)
  el.append(page.app)
  page.placePlots()
}
