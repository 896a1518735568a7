// Keeps what was typed into a form through updates of the page, a reload and a new login.
const DRAFTS_KEY = `sglscope-drafts-${location.pathname}`
const editedForms = new WeakSet()

const fieldsOf = (form) => [...form.elements].filter((field) => field.name)
const nameOf = (form) => fieldsOf(form)[0]?.name
const textOf = (form) => String(new URLSearchParams(new FormData(form)))

// A closed Range menu follows the window again, so only the other forms hold on to their fields.
const isDraft = (field) => field.name && editedForms.has(field.form) && field.form.dataset.send !== "change"

function tell(form, outcome) {
  const line = form.querySelector(".outcome")
  if (line && line.textContent !== outcome) line.textContent = outcome
}

function clearForm(form) {
  editedForms.delete(form)
  form.reset()
}

function saveDrafts(app, wasSent) {
  const forms = [...app.querySelectorAll("form")].filter((form) => editedForms.has(form))
  const drafts = forms.map((form) => ({
    name: nameOf(form),
    values: Object.fromEntries(new FormData(form)),
    isOpen: form.closest(".menu")?.open,
    wasSent: wasSent(form),
  }))
  try {
    sessionStorage.setItem(DRAFTS_KEY, JSON.stringify(drafts))
  } catch {} // The browser may forbid storage.
}

function restoreDrafts(app) {
  let drafts = []
  try {
    drafts = JSON.parse(sessionStorage.getItem(DRAFTS_KEY)) ?? []
  } catch {}
  for (const { name, values, isOpen, wasSent } of drafts) {
    const form = [...app.querySelectorAll("form")].find((each) => nameOf(each) === name)
    if (!form) continue
    for (const field of fieldsOf(form)) {
      const value = values[field.name]
      if (field.type === "checkbox") field.checked = value !== undefined
      if (field.type === "checkbox" || value === undefined) continue
      // A choice that is not on offer yet must not turn into "any server".
      if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value))
      field.value = value
    }
    editedForms.add(form)
    if (isOpen) form.closest(".menu").open = true
    if (wasSent) tell(form, "This was not confirmed before the reload. Send it again unless it is on the timeline.")
  }
}
