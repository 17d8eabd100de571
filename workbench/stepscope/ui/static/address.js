// Every move between pages is made here, as Back makes it: the address changes, and Streamlit
// follows. Left to itself, Streamlit writes the query and the path as two entries of the history,
// and carries one page's query over to the next.

const REPORT_MS = 100;
let [blurredAt, clickedButton] = [0, null];

function go(href, replace) {
  const url = new URL(href, location.href);
  const [part, query] = [url.hash.slice(1), url.searchParams];
  url.hash = "";
  const sameThing =
    url.pathname === location.pathname &&
    query.get("id") === new URLSearchParams(location.search).get("id");
  history[replace || url.href === location.href ? "replaceState" : "pushState"]({}, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
  if (part) document.querySelector(`.st-key-${CSS.escape(part)}`)?.scrollIntoView();
  else if (!sameThing) document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
}

function withChanges(link) {
  const url = Object.assign(new URL(location.href), { hash: link.hash });
  for (const [name, value] of Object.entries(JSON.parse(link.dataset.changes))) {
    if (value === null) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  return url;
}

function followLink(event) {
  const link = event.target.closest?.("a[href]");
  const inNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
  if (inNewTab || link?.origin !== location.origin) return;
  if (!window.address.paths.includes(link.pathname)) return;
  event.preventDefault();
  event.stopPropagation();
  // On a phone the top bar is a drawer, which covers the page.
  const drawer = link.closest('[data-testid="stSidebar"]');
  drawer?.querySelector('[data-testid="stSidebarCollapseButton"] button')?.click();
  const href = link.dataset.changes ? withChanges(link) : link.href;
  // A tap ends as it takes the focus from a field, whose text must reach this page first.
  if (performance.now() - blurredAt < REPORT_MS) setTimeout(() => go(href), REPORT_MS);
  else go(href);
}

// The second half of a double click would press a button twice, or close the dialog that it opened.
function dropSecondClick(event) {
  if (event.detail > 1 && clickedButton) return event.stopImmediatePropagation();
  clickedButton = event.target.closest?.(".stButton, .stFormSubmitButton");
}

function listen() {
  addEventListener("click", dropSecondClick, true);
  addEventListener("click", followLink, true);
  addEventListener("focusout", ({ target }) => {
    if (target.matches("input, textarea")) blurredAt = performance.now();
  });
  // The top bar is drawn before this script loads. A link that was clicked meanwhile has the focus.
  const clicked = document.querySelector('[data-testid="stTopNavLink"]:focus:not(:focus-visible)');
  if (clicked) go(clicked.href, true);
}

export default function ({ data: { paths, move } }) {
  if (!window.address) listen();
  const made = window.address?.made;
  window.address = { paths, made: move?.id ?? made };
  if (move && move.id !== made) go(move.url, move.replace);
}
