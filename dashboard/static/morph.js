// Updates HTML by changing only what differs, so that focus, selections, open menus and typed text survive.
const HOLD_ORDER_MS = 3000
const HOLD_CHOICE_MS = 1500
const chosen = { select: null, until: 0 }
const held = { body: null, timer: 0 }

function morph(node, wanted) {
  const [present, next] = [[...node.childNodes], [...wanted.childNodes]]
  next.forEach((child, index) => {
    const old = present[index]
    if (!old) node.append(child)
    else if (old.nodeName !== child.nodeName || leadsElsewhere(old, child)) old.replaceWith(child)
    else if (old.nodeType !== Node.ELEMENT_NODE) old.data === child.data || (old.data = child.data)
    else if (!old.isEqualNode(child)) morphElement(old, child)
  })
  present.slice(next.length).forEach((extra) => extra.remove())
}

// A finding that is being clicked must not turn into another one, or the click would open that.
const leadsElsewhere = (old, wanted) => old.matches?.(".finding") && old.dataset.set !== wanted.dataset.set

// The answer to one arrow key must not undo the next.
function holdChoice(select) {
  Object.assign(chosen, { select, until: Date.now() + HOLD_CHOICE_MS })
}

const isBeingWalked = (node) => node === chosen.select && Date.now() < chosen.until && node.matches(":focus")

function morphElement(old, wanted) {
  if (old.matches(".menu[open], .outcome") || isDraft(old) || isBeingWalked(old)) return
  const keepsContent = ["plot", "region"].some((kind) => kind in old.dataset && kind in wanted.dataset)
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name)
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value)
  }
  const { value } = wanted
  if (old.matches("tbody")) alignRows(old, wanted)
  if (!keepsContent) morph(old, wanted)
  if (old.matches("select, input[type=text]")) old.value = value
}

// Rows are matched by their link and keep their order while the pointer moves over them, so a click hits the intended row.
function alignRows(body, wanted) {
  const links = new Set([...wanted.rows].map(linkOf))
  if (links.has(undefined) || links.size < wanted.rows.length) return
  const [present, next] = [[...body.rows], [...wanted.rows]]
  arrange(body, body === held.body ? present : inOrderOf(next, present))
  arrange(wanted, body === held.body ? inOrderOf(present, next) : next)
}

const linkOf = (row) => row.querySelector("[data-set]")?.dataset.set

// Rows that the pattern lacks take the places that are left.
function inOrderOf(pattern, rows) {
  const byLink = new Map(rows.map((row) => [linkOf(row), row]))
  const matches = pattern.map((row) => byLink.get(linkOf(row)))
  const matched = new Set(matches)
  const others = rows.filter((row) => !matched.has(row))
  return [...matches.map((row) => row ?? others.shift()).filter(Boolean), ...others]
}

function arrange(body, rows) {
  if (rows.every((row, index) => row === body.childNodes[index])) return
  const focused = body.getRootNode().activeElement
  body.replaceChildren(...rows)
  if (body.contains(focused)) focused.focus({ preventScroll: true })
}

// The order is held only briefly, or a resting pointer would stop the worst rank from moving to the top.
function holdOrder(body, onRelease) {
  clearTimeout(held.timer)
  held.body = body
  held.timer = setTimeout(() => {
    releaseOrder()
    onRelease()
  }, HOLD_ORDER_MS)
}

function releaseOrder() {
  held.body = null
}
