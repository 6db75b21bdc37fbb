// The server renders every view. This script logs in, fetches the views, and posts their forms.
const POLL_MILLISECONDS = 1500;
const VIEWS = ["approvals", "sources", "calls", "try"];
const element = (id) => document.getElementById(id);
const say = (text) => (element("message").textContent = text);
const lastHtml = new WeakMap();
let isUnreachable = false;

async function request(path, form) {
  const response = await fetch(`${document.body.dataset.base}/${path}`, {
    method: form ? "POST" : "GET",
    body: form && new URLSearchParams(form),
    headers: { "X-Ferrule-Console": "1", Authorization: `Bearer ${sessionStorage.token ?? ""}` },
  });
  const text = await response.text();
  if (response.status === 401) logOut();
  if (!response.ok) throw new Error(text);
  return text;
}

// Replace an element's content, and keep the focus and whatever the person has unfolded.
function show(target, html) {
  if (lastHtml.get(target) === html) return;
  lastHtml.set(target, html);
  const focused = target.contains(document.activeElement) && document.activeElement.id;
  const unfolded = [...target.querySelectorAll("details[open]")].map((details) => details.id);
  target.innerHTML = html;
  for (const id of unfolded) element(id)?.setAttribute("open", "");
  if (focused) element(focused)?.focus();
  for (const time of target.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const isToday = date.toDateString() === new Date().toDateString();
    time.textContent = isToday ? date.toLocaleTimeString() : date.toLocaleString();
  }
}

function currentView() {
  const [name, query = ""] = location.hash.slice(1).split("?");
  return { name: VIEWS.includes(name) ? name : "approvals", query };
}

async function refresh({ keepForm = false } = {}) {
  if (!sessionStorage.token) return;
  const hash = location.hash;
  const { name, query } = currentView();
  const approvals = await request("approvals");
  const count = Number(approvals.match(/data-count="(\d+)"/)[1]);
  element("count").textContent = count;
  element("count").hidden = !count;
  document.title = count ? `(${count}) Ferrule` : "Ferrule";
  if (!(name === "try" && keepForm)) {
    const search = name === "calls" ? new URLSearchParams({ filter: element("filter").value }) : query;
    const html = name === "approvals" ? approvals : await request(`${name}?${search}`);
    if (hash === location.hash && sessionStorage.token) show(element("view"), html);
  }
  await showVerdict();
}

async function showVerdict() {
  const form = element("try");
  if (!form) return;
  const typed = () => String(new URLSearchParams(new FormData(form)));
  const asked = typed();
  const html = await request("verdict", asked);
  if (form.isConnected && asked === typed()) show(element("verdict"), html);
}

async function navigate() {
  const code = location.hash.match(/^#code=(.+)/)?.[1];
  if (code) {
    history.replaceState(null, "", "#approvals");
    sessionStorage.token = await request("login", { code });
  }
  say("");
  layOut();
  await refresh();
}

function layOut() {
  const isLoggedIn = Boolean(sessionStorage.token);
  element("login").hidden = isLoggedIn;
  document.querySelector("nav").hidden = !isLoggedIn;
  element("filter-bar").hidden = !isLoggedIn || currentView().name !== "calls";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${currentView().name}` ? "page" : null;
  }
}

function logOut() {
  delete sessionStorage.token;
  show(element("view"), "");
  layOut();
}

async function submit(form, button) {
  if (form.id === "token-form") {
    sessionStorage.token = element("token").value.trim();
    form.reset();
    return navigate();
  }
  const isInResult = Boolean(form.closest("#result"));
  if (form.dataset.target) show(element(form.dataset.target), '<p class="empty">Running…</p>');
  const html = await request(form.dataset.post, new FormData(form, button)).catch((error) => {
    if (form.dataset.target) show(element(form.dataset.target), "");
    throw error;
  });
  if (form.dataset.target) return show(element(form.dataset.target), html);
  if (isInResult) return element("try").requestSubmit();
  element("message").innerHTML = html;
  await refresh({ keepForm: true });
}

async function poll() {
  try {
    await refresh({ keepForm: true });
    if (isUnreachable) say("");
    isUnreachable = false;
  } catch (error) {
    isUnreachable = true;
    report(error);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function report(error) {
  say(error instanceof TypeError ? "The server does not answer." : error.message);
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  submit(event.target, event.submitter).catch(report);
});
document.addEventListener("input", ({ target }) => {
  if (target.id === "tool") location.hash = `try?tool=${target.value}`;
  else if (target.id === "filter") refresh().catch(report);
  else showVerdict().catch(report);
});
element("log-out").addEventListener("click", logOut);
element("print-link").addEventListener("click", () => request("link", {}).then(say, report));
addEventListener("hashchange", () => navigate().catch(report));
navigate().catch(report).then(poll);
