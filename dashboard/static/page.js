// The live page. The server sends each region as HTML; clicks go back as changes to the URL's query.
const REGIONS = ["bar", "pulse", "lead", "cards", "tables", "details"]
const ACKNOWLEDGE_EVERY = 4
const STALE_AFTER_MS = 4000
const ANSWER_WITHIN_MS = 1500
const TYPING_MS = 200
const RESULT_PEEK_PX = 100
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
      <main tabindex="-1">${REGIONS.slice(2).map((name) => `<div data-region="${name}"></div>`).join("")}</main>
      <button class="out-of-sight" data-show="[data-result]" hidden></button>`
    this.alert = this.app.querySelector("[role=alert]")
    this.heardAt = Date.now()
    this.isCutOff = false
    this.tickets = this.navigations = 0
    this.unanswered = new Map()
    sglscope.offerThemes(this.app)
    sglscope.followPointer(this.app)
    this.listen()
    this.follow()
    if (this.ownsWindow) {
      restoreDrafts(this.app)
      addEventListener("pagehide", () => saveDrafts(this.app, (form) => [...this.unanswered.values()].some((sent) => sent.form === form)))
    }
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
      const { remove, ask, show } = event.target.dataset
      if (remove && (!ask || confirm(ask))) this.submit(event.target.form, `id=${remove}`)
      if (show) app.querySelector(show)?.scrollIntoView({ block: "center" })
      for (const menu of app.querySelectorAll(".menu[open]")) {
        if (!menu.contains(event.target) || change) close(menu)
      }
    })
    app.addEventListener("keydown", ({ key }) => {
      if (key === "Escape") app.querySelectorAll(".menu[open]").forEach(close)
    })
    app.addEventListener("focusin", ({ target }) => {
      this.focused = target
      for (const menu of app.querySelectorAll(".menu[open]")) menu.open = menu.contains(target) || target.matches("main")
    })
    addEventListener("pointerdown", () => (this.focused = null), true)
    app.addEventListener("pointermove", ({ target }) => {
      const body = target.closest("tbody")
      const region = body?.closest("[data-region]").dataset.region
      if (body) holdOrder(body, () => this.paint(region))
    })
    app.addEventListener("change", ({ target }) => {
      const { choose, also = "" } = target.dataset
      if (choose) holdChoice(target)
      if (choose) this.send({ change: `${choose}=${encodeURIComponent(target.value)}&${also}` })
    })
    app.addEventListener("input", ({ target }) => {
      if (!("live" in target.dataset)) return void (target.form && editedForms.add(target.form))
      clearTimeout(this.typing)
      this.typing = setTimeout(() => this.send({ change: `${target.name}=${encodeURIComponent(target.value)}` }), TYPING_MS)
    })
    app.addEventListener("submit", (event) => {
      const form = event.target
      if (form.method === "post") return
      event.preventDefault()
      const fields = new URLSearchParams(new FormData(form))
      if (form.dataset.download) return this.download(form, fields)
      if (form.dataset.send !== "change") return this.submit(form, String(fields))
      this.send({ change: String(fields) })
      if (!form.querySelector("[data-live]")) clearForm(form)
      if (form.closest(".menu")) close(form.closest(".menu"))
    })
    document.addEventListener("visibilitychange", () => {
      this.heardAt = Date.now()
      if (!document.hidden) this.acknowledge()
    })
    if (!this.ownsWindow) return
    const navigate = () => this.send({ query: location.search.slice(1), navigation: ++this.navigations })
    addEventListener("popstate", navigate)
    // Back may have been pressed again while the page was loading.
    if (new URL(performance.getEntriesByType("navigation")[0].name).search !== location.search) navigate()
    addEventListener("scroll", () => this.pointAtResult())
  }

  // A failure is told in the form, which keeps what was typed.
  async download(form, body) {
    const outcome = form.querySelector(".outcome")
    if (this.isDownloading) return
    this.isDownloading = true
    outcome.textContent = "Building it…"
    try {
      const reply = await fetch(`${form.dataset.download}?${JSON.parse(this.content.address).query}`, { method: "POST", body })
      if (!reply.ok) return void (outcome.textContent = (await reply.json()).error)
      const [, name] = reply.headers.get("Content-Disposition").match(/"(.*)"/)
      const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(await reply.blob()), download: name })
      link.click()
      setTimeout(() => URL.revokeObjectURL(link.href), 60_000)
      outcome.textContent = ""
      close(form.closest(".menu"))
    } catch {
      outcome.textContent = "sglscope does not answer. Your note is kept; try again once it is back."
    } finally {
      this.isDownloading = false
    }
  }

  // A note or a silence stays in its form until sglscope has answered. Sent again unchanged, it keeps its ticket.
  submit(form, fields) {
    const same = [...this.unanswered].find(([, sent]) => sent.form === form && sent.fields === fields)
    const ticket = same?.[0] ?? ++this.tickets
    if (!same) this.unanswered.set(ticket, { form, fields, at: Date.now() })
    this.send({ [form.dataset.send]: fields, ticket })
    this.checkContact()
  }

  onAnswer({ ticket, refusal }) {
    const { form, fields } = this.unanswered.get(ticket) ?? {}
    // Answers come in order, but Panel may send only the last of several.
    for (const each of this.unanswered.keys()) if (each <= ticket) this.unanswered.delete(each)
    if (!form?.closest(".menu")) return
    tell(form, refusal)
    if (refusal) return void (form.closest(".menu").open = true)
    if (fields === textOf(form)) clearForm(form)
    else if (!fields.startsWith("id=")) return // The viewer has typed on.
    close(form.closest(".menu"))
    this.paint("bar")
  }

  // Panel takes the page out of the document while it swaps the plots, and a new view may lack the control.
  restoreFocus() {
    if (!this.focused || !this.app.isConnected || document.activeElement !== document.body) return
    const place = this.app.contains(this.focused) ? this.focused : this.app.querySelector("main")
    place.focus({ preventScroll: true })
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
    watch("address", () => this.showAddress(JSON.parse(content.address)))
    watch("answer", () => this.onAnswer(JSON.parse(content.answer)))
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
    if (this.ownsWindow && ["lead", "tables"].includes(region)) requestAnimationFrame(() => this.pointAtResult())
    this.restoreFocus()
  }

  // Only a choice on the page adds to the history. An answer to Back does not, nor one that Back has overtaken.
  showAddress({ query, navigation, isChosen }) {
    if (!this.ownsWindow || !isChosen || navigation !== this.navigations || query === location.search.slice(1)) return
    if (viewOf(query) !== viewOf(location.search) && !this.reveal) scrollTo(0, 0)
    history.pushState(null, "", query ? `?${query}` : location.pathname)
    this.hasSeenResult = false
    requestAnimationFrame(() => this.pointAtResult())
  }

  // A drag's result may be far from the chart. A button points to it until it has been on the screen.
  pointAtResult() {
    const [button, result] = [".out-of-sight", "[data-result]"].map((each) => this.app.querySelector(each))
    const box = result?.getBoundingClientRect()
    const isBelow = box?.top > innerHeight - RESULT_PEEK_PX
    const isAbove = box?.bottom < RESULT_PEEK_PX + Math.max(0, this.alert.parentNode.getBoundingClientRect().bottom)
    if (result?.isConnected && !isBelow && !isAbove) this.hasSeenResult = true
    button.hidden = !result || this.hasSeenResult !== false
    if (!button.hidden) button.textContent = `${result.dataset.result} ${isBelow ? "↓" : "↑"}`
  }

  onCutOff() {
    this.isCutOff = true
    if (!this.model.live) this.heardAt = Date.now()
  }

  // The page of a file gets no beats, so only its socket's closing tells.
  isOutOfContact() {
    return this.isCutOff || (this.model.live && !document.hidden && Date.now() - this.heardAt > STALE_AFTER_MS)
  }

  async checkContact() {
    const silence = Date.now() - this.heardAt
    const stale = this.isOutOfContact()
    for (const { form, at } of this.unanswered.values()) {
      if (stale || Date.now() - at > ANSWER_WITHIN_MS) tell(form, "sglscope has not confirmed this yet. What you typed is kept.")
    }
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
    if (reply?.ok && this.isOutOfContact()) location.reload()
    else this.probing = false
  }
}

const viewOf = (query) => ["tab", "rank", "only"].map((name) => new URLSearchParams(query).get(name) ?? "").join("&")

function close(menu) {
  const hadFocus = menu.matches(":focus-within")
  menu.open = false
  if (hadFocus) menu.querySelector("summary").focus()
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
    dropNotebookEchoes(view.model)
    drawLonePoints()
    const page = new Page(model, el)
    pages.set(view, page)
    if (page.ownsWindow) view.model.document.on_event("connection_lost", () => page.onCutOff())
  }
  const page = pages.get(view)
  el.append(page.app)
  page.placePlots()
  page.restoreFocus()
}
