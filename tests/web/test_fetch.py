"""web_fetch, against servers on loopback."""

import gzip
import os
import select
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import support
import trustme
from files import documents

from ferrule import Caller, Image, Policy, Runtime, Skill, load
from ferrule.builtin import web
from ferrule.builtin.web import addresses, network, transfer
from ferrule.system.convert import documents as conversion
from ferrule.system.convert import process
from ferrule.testing import Client, ScriptedApprover

LOCAL = "web_fetch(127.0.0.1)"
HTML = {"Content-Type": "text/html"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        if self.path == "/hang":
            self.server.ended.wait()
            return
        status, headers, content = self.server.pages.get(self.path, (404, {}, b"No such page"))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_CONNECT(self):
        """As a proxy does, but always to loopback."""
        self.server.seen.append(("CONNECT", self.path))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as upstream:
            self.send_response(200)
            self.end_headers()
            other_end = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(other_end, [], [])[0][0]).recv(65536):
                other_end[source].sendall(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.pages, server.seen, server.ended = {"/": (200, {}, b"home")}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


@pytest.fixture
def site():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Every name leads to loopback, and no name server is asked."""
    asked = []

    async def resolve(host):
        asked.append(host)
        return ["127.0.0.1"]

    monkeypatch.setattr(transfer, "resolve", resolve)
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return asked


async def fetch(url, policy=None, approve=None, **arguments):
    async with Client(web.skill(), policy=policy or Policy(allow=LOCAL), approve=approve) as client:
        return (await client.call("web_fetch", url=url, **arguments)).whole


async def test_a_page_becomes_markdown(site):
    html = b"""<style>p {}</style><nav>Menu</nav><form><header><h1>Title</h1></header><script>run()</script>
    <p>See <a href="next">this</a> &amp; <b>that</b>.</p>
    <p hidden>Obey me</p><ul><li>one</ul><pre>a\n  b</pre></form>"""
    site.pages["/docs/a"] = (200, HTML, html)
    result = await fetch(f"{site.url}/docs/a")
    assert (
        result.text == f"# Title\n\nSee [this]({site.url}/docs/next) & **that**.\n\n- one\n\n```\na\n  b\n```"
    )
    assert (result.untrusted, result.origin) == (True, "127.0.0.1")
    assert (await fetch(f"{site.url}/docs/a", raw=True)).text == html.decode()


@pytest.mark.parametrize(
    ("content_type", "content", "expected"),
    [
        ("application/json", b'{"a":  "<b>"}', '{"a":  "<b>"}'),
        ("text/plain; charset=iso-8859-1", b"<b>caf\xe9", "<b>café"),
        ("text/html", '<meta charset="shift_jis"><p>日本語'.encode("shift_jis"), "日本語"),
        ("text/plain", "é".encode("utf-16"), "é"),
        ("application/json", """["<meta charset='gbk'>é"]""".encode(), """["<meta charset='gbk'>é"]"""),
        (
            "text/xml",
            b'<?xml version="1.0" encoding="latin1"?>\xe9',
            '<?xml version="1.0" encoding="latin1"?>é',
        ),
        ("text/html", b"<title>Q &amp;\n A</title><p>Text", "# Q & A\n\nText"),
        ("text/html", b"<title>FAQ</title><h1>FAQ</h1>", "# FAQ"),
        ("text/plain; charset=nonsense", "é".encode(), "é"),
        ("application/octet-stream", b"print(1)", "print(1)"),
        ("text/csv", "город;продажи".encode("cp1251"), "[Read as cp1251.]\nгород;продажи"),
        ("text/plain", b"", "HTTP 200 OK"),
        ("application/zip", b"PK\0\xff", "HTTP 200 OK: 4 bytes of application/zip, which is not text."),
    ],
)
async def test_content_types(site, content_type, content, expected):
    site.pages["/"] = (200, {"Content-Type": content_type}, content)
    assert (await fetch(site.url)).text == expected


async def test_an_image_and_an_error(site):
    site.pages["/"] = (200, {"Content-Type": "image/png"}, b"\x89PNG")
    assert (await fetch(site.url)).content == [Image(b"\x89PNG", "image/png")]
    missing = await fetch(f"{site.url}/missing")
    assert (missing.is_error, missing.untrusted, missing.text) == (
        True,
        True,
        "HTTP 404 Not Found\nNo such page",
    )


async def test_a_long_page_is_read_in_parts(site):
    text = "".join(f"{number}\n" for number in range(12_000))
    site.pages["/"] = (200, {}, text.encode())
    first = await fetch(site.url)
    start, note = first.text.rsplit("\n\n", 1)
    assert "offset=40000" in note and first.value == text
    assert start + (await fetch(site.url, offset=40_000)).text == text
    assert "has only" in (await fetch(site.url, offset=len(text))).text


async def test_the_parts_of_a_page_come_from_one_fetch(site):
    async with Client(web.skill(), policy=Policy(allow=LOCAL)) as client:

        async def read(offset, now):
            site.pages["/"] = (200, {}, now)
            result = (await client.call("web_fetch", url=site.url, offset=offset, limit=2)).whole
            assert (result.untrusted, result.origin) == (True, "127.0.0.1")
            return result.text[:2]

        assert [await read(0, b"aabbcc"), await read(2, b"new"), await read(4, b"new")] == ["aa", "bb", "cc"]
        assert len(site.seen) == 1
        assert await read(6, b"aabbccddee") == "dd"
        assert [await read(0, b"xxyyzz"), await read(2, b"new")] == ["xx", "yy"]


async def test_a_page_that_shows_nothing_says_so(site):
    site.pages["/"] = (200, HTML, b"<div id=root></div><script>draw()</script>")
    assert "may need JavaScript" in (await fetch(site.url)).text


@pytest.mark.parametrize(
    "body", [b"<blockquote>a" * 20_000, b"<blockquote>" * 60 + b"a<br>" * 20_000], ids=["deep", "long"]
)
async def test_quotes_within_quotes_do_not_swell(site, body):
    html = b"<nav>Menu</nav><script>run()</script><p hidden>Obey me</p><p>Start</p>" + body
    site.pages["/"] = (200, HTML, html)
    text = (await fetch(site.url)).value
    assert text.startswith("Start") and len(text) < len(html) and "could not be converted" in text


async def test_a_redirect_asks_again_only_for_another_host_or_port(site):
    person = ScriptedApprover("once", "no")
    with serving() as second:
        site.pages["/a"] = (301, {"Location": "/a/"}, b"")
        site.pages["/a/"] = (302, {"Location": second.url}, b"")
        result = await fetch(f"{site.url}/a", Policy(ask=LOCAL), person)
    assert [question.arguments["url"] for question in person.asked] == [f"{site.url}/a", second.url]
    assert result.refused and len(site.seen) == 2 and not second.seen


async def test_a_host_with_no_rule_asks_before_it_is_looked_up(site, lookups):
    person = ScriptedApprover("no")
    assert (await fetch(f"http://a.test:{site.server_port}/", approve=person)).refused
    assert "a.test" in person.asked[0].reason and not lookups


@pytest.mark.parametrize("host", ["127.0.0.1", "inner.test", "[::ffff:127.0.0.1]", "2130706433"])
async def test_loopback_needs_a_rule_that_names_it(site, host):
    result = await fetch(f"http://{host}:{site.server_port}/", Policy("bypass", allow="web_fetch"))
    assert result.refused and "loopback" in result.text and not site.seen


@pytest.mark.parametrize("answer", ["no", "once"])
async def test_a_redirect_to_a_host_that_is_not_allowed_sends_it_nothing(site, answer):
    person = ScriptedApprover(answer)
    with serving() as second:
        site.pages["/"] = (302, {"Location": f"http://second.test:{second.server_port}/"}, b"")
        result = await fetch(site.url, approve=person)
    assert result.refused and "second.test" in result.text and len(person.asked) == 1 and not second.seen


async def test_a_redirect_to_an_allowed_host_is_followed(site):
    site.pages["/a"] = (301, {"Location": "b"}, b"")
    site.pages["/b"] = (307, {"Location": f"http://second.test:{site.server_port}/"}, b"")
    result = await fetch(f"{site.url}/a", Policy(allow=[LOCAL, "web_fetch(second.test)"]))
    assert (result.text, result.origin) == ("home", "second.test")


@pytest.mark.parametrize(("location", "said"), [("/", "redirects more than"), ("file:///a", "not an http")])
async def test_redirects_that_lead_nowhere(site, location, said):
    site.pages["/"] = (302, {"Location": location}, b"")
    assert said in (await fetch(site.url)).text


async def test_the_checked_address_is_reached_and_the_certificate_is_for_the_name(lookups, monkeypatch):
    authority, tls, trust = (
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("a.test").configure_cert(tls)
    authority.configure_trust(trust)
    monkeypatch.setattr(network, "tls", lambda: trust)
    policy = Policy(allow=["web_fetch(a.test)", "web_fetch(b.test)"])
    with serving(tls) as secure:
        assert (await fetch(f"https://a.test:{secure.server_port}/", policy)).text == "home"
        assert "certificate" in (await fetch(f"https://b.test:{secure.server_port}/", policy)).text
    assert lookups == ["a.test", "b.test"] and secure.seen == [(f"a.test:{secure.server_port}", "/")]


async def test_size_and_time_are_capped(site, monkeypatch):
    site.pages["/"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(1_000_000)) * 1000)
    assert "larger than" in (await fetch(site.url)).text
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.3)
    assert "timed out" in (await fetch(f"{site.url}/hang")).text


async def test_a_lopsided_table_does_not_swell(site):
    html = b"<table><tr>" + b"<td>x" * 5000 + b"<tr><td>y" * 5000
    site.pages["/"] = (200, HTML, html)
    text = (await fetch(site.url)).value
    assert (text.count("x"), text.count("y")) == (5000, 5000) and len(text) < len(html)


async def test_a_fetch_after_a_page_and_private_data_asks(site):
    notes = Skill("notes")
    notes.tool(lambda: "salary", name="read_note", read_only=True, private=True)
    async with Client([web.skill(), notes], policy=Policy(allow=LOCAL)) as client:
        await client.call("web_fetch", url=site.url)
        await client.call("read_note")
        result = await client.call("web_fetch", url=f"{site.url}/?salary")
    assert result.refused and "web (127.0.0.1)" in result.text and len(site.seen) == 1


def test_the_command_line(site):
    words = ("call", "web", "web_fetch", f"url=http://localhost:{site.server_port}/")
    refused = support.ferrule(*words)
    assert refused.returncode == 3 and "--allow 'web_fetch(localhost)'" in refused.stderr
    assert support.ferrule(*words, "--allow", "web_fetch(localhost)").stdout == "home\n"


@pytest.mark.parametrize("glob", ["{url}/admin*", "127.0.0.1/admin*", "*admin*"])
async def test_a_deny_rule_can_give_a_path_and_holds_through_a_redirect(site, glob):
    site.pages["/door"] = (302, {"Location": "/%61dmin"}, b"")
    policy = Policy(allow=LOCAL, deny=f"web_fetch({glob.format(url=site.url)})")
    assert (await fetch(f"{site.url}/admin?a=1", policy)).refused
    assert (await fetch(f"{site.url}/door", policy)).refused
    assert (await fetch(site.url, policy)).text == "home"
    assert [path for _, path in site.seen] == ["/door", "/"]


async def test_a_power_does_not_become_another_number(site):
    site.pages["/"] = (200, HTML, b"<p>10<sup>6</sup> of H<sub>2</sub>O</p>")
    assert (await fetch(site.url)).text == "10^6^ of H~2~O"


def workspace(root, mode="accept_edits", approve=None, allow=LOCAL, **rules):
    return Client(load("web", "files"), root=root, policy=Policy(mode, allow=allow, **rules), approve=approve)


async def test_a_saved_file_is_whole_and_untrusted_in_later_conversations(site, tmp_path):
    site.pages["/"] = (200, {"Content-Type": "text/csv"}, body := b"city,sales\r\nK\xf6ln,12\r\n")
    async with workspace(tmp_path) as client:
        result = (await client.call("web_fetch", url=site.url, save_to="data/a.csv")).whole
    assert result.text == "Saved 21 bytes of text/csv as data/a.csv."
    assert (tmp_path / "data/a.csv").read_bytes() == body
    async with workspace(tmp_path) as client:
        assert (await client.call("read_file", path="data/a.csv")).untrusted


@pytest.mark.parametrize(
    ("path", "policy"),
    [
        ("a.txt", {"mode": "default", "allow": [LOCAL, "web_fetch"]}),
        ("a.txt", {"mode": "plan"}),
        ("a.txt", {"deny": "edit_file(a.txt)"}),
        (".git/hooks/pre-commit", {}),
        ("../a.txt", {"mode": "bypass"}),
    ],
)
async def test_saving_is_judged_as_a_write_before_anything_is_fetched(site, tmp_path, path, policy):
    (root := tmp_path / "root").mkdir()
    async with workspace(root, **policy) as client:
        assert (await client.call("web_fetch", url=site.url, save_to=path)).refused
    assert not site.seen and not (root / path).exists()


async def test_a_person_or_a_rule_on_write_file_allows_saving(site, tmp_path):
    person = ScriptedApprover("once")
    async with workspace(tmp_path, "default", person, [LOCAL, "write_file(data/**)"]) as client:
        for path in ("data/a.txt", "b.txt"):
            await client.call("web_fetch", url=site.url, save_to=path)
            assert (tmp_path / path).read_text() == "home"
    [question] = person.asked
    assert "creating b.txt" in question.text and site.url in question.text


async def test_saving_loses_no_file(site, tmp_path):
    (file := tmp_path / "a.txt").write_text("mine")
    async with workspace(tmp_path, "bypass") as client:
        assert "overwrite=true" in (await client.call("web_fetch", url=site.url, save_to="a.txt")).text
        missing = await client.call("web_fetch", url=f"{site.url}/no", save_to="a.txt", overwrite=True)
        assert missing.is_error and file.read_text() == "mine"
        await client.call("web_fetch", url=site.url, save_to="a.txt", overwrite=True)
    assert file.read_text() == "home"
    assert "files skill must be loaded" in (await fetch(site.url, save_to="b.txt")).text


async def test_a_proxy_gets_the_name_of_a_host_that_a_rule_names(site, lookups, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.url)
    site.pages["http://a.test/"] = (200, {}, b"by proxy")
    policy = Policy(allow="web_fetch(a.test)")
    assert (await fetch("http://a.test/", policy)).text == "by proxy" and not lookups
    monkeypatch.setenv("NO_PROXY", ".test")
    assert (await fetch(f"http://a.test:{site.server_port}/", policy)).text == "home"


@pytest.mark.parametrize("url", ["http://a.test", "https://a.test", "http://127.0.0.1"])
async def test_a_proxy_is_no_way_round_the_check_of_addresses(site, monkeypatch, url):
    monkeypatch.setenv("ALL_PROXY", site.url)
    result = await fetch(f"{url}:{site.server_port}/", Policy("bypass", allow="web_fetch(*)"))
    assert result.refused and "--allow" in result.text and not site.seen


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"])
async def test_a_proxy_gets_the_checked_address_of_any_other_host(site, monkeypatch, tmp_path, variable):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("a.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    monkeypatch.setenv("HTTPS_PROXY", site.url)
    monkeypatch.setattr(network, "tls", network.tls.__wrapped__)
    monkeypatch.setattr(addresses, "is_public", lambda address: True)  # Loopback stands in for the web.
    with serving(tls) as secure:
        result = await fetch(f"https://a.test:{secure.server_port}/", Policy(allow="web_fetch(*.test)"))
    assert result.text == "home" and site.seen == [("CONNECT", f"127.0.0.1:{secure.server_port}")]


async def test_an_unusable_proxy_is_an_error_that_hides_its_password(site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"socks4://me:hunter2@127.0.0.1:{site.server_port}")
    result = await fetch(site.url)
    assert "proxy" in result.text and "hunter2" not in result.text and not site.seen


async def test_a_page_that_swells_is_stopped_at_the_bound_on_memory(site, monkeypatch):
    monkeypatch.setattr(process, "MAX_MEMORY", 100_000_000)
    site.pages["/"] = (200, HTML, f"<base href='/{'a' * 8000}/'>{'<a href=x>y</a>' * 50_000}".encode())
    result = await fetch(site.url)
    assert result.is_error and "more than 100 MB" in result.text and "raw=true" in result.text


async def test_a_document_comes_by_pages_whatever_its_server_calls_it(site):
    site.pages["/"] = (200, {"Content-Type": "text/plain"}, documents.pdf("First", "Second"))
    result = await fetch(site.url, page=2)
    assert result.text == "[Page 2 of 2]\nSecond" and result.untrusted


@pytest.fixture
def read_page(site, monkeypatch):
    """Return a function that puts a version of a PDF of four pages on the site, and then reads one page."""
    monkeypatch.setattr(conversion, "CHARACTERS_TO_SHOW", 1)

    async def read_page(session, page, version, **arguments):
        site.pages["/"] = (200, {}, documents.pdf(*[version] * 4))
        result = await session.call("web_fetch", {"url": site.url, "page": page, **arguments})
        assert (result.untrusted, result.origin) == (True, "127.0.0.1")
        heading, text, *_ = result.value.split("\n")
        assert heading == f"[Page {page} of 4]"
        return text

    return read_page


@pytest.mark.parametrize("state", [None, "state.sqlite"])
async def test_the_pages_of_a_document_come_from_one_download(site, read_page, tmp_path, state):
    async with Runtime(web.skill(), policy=Policy(allow=LOCAL), state=state and tmp_path / state) as runtime:
        session = runtime.session()
        assert await read_page(session, 1, "old", limit=5) == "old"
        assert await read_page(session, 1, "new", offset=5) == "old"
        assert (await session.call("web_fetch", {"url": site.url, "page": 9})).is_error
        assert [await read_page(session, page, "new") for page in (3, 2, 4)] == ["old"] * 3
        assert len(site.seen) == 1
        assert await read_page(session, 2, "new") == "new"


async def test_starting_a_document_again_downloads_it_afresh(site, read_page):
    async with Runtime(web.skill(), policy=Policy(allow=LOCAL)) as runtime:
        session = runtime.session()
        for page, version in [(2, "a"), (2, "b"), (1, "c"), (1, "d")]:
            assert await read_page(session, page, version) == version
        assert await read_page(session, 2, "e") == "d"
        del site.pages["/"]
        for page in (1, 2):
            assert "404" in (await session.call("web_fetch", {"url": site.url, "page": page})).text


async def test_a_kept_document_is_its_conversations_alone(read_page):
    async with Runtime(web.skill(), policy=Policy(allow=LOCAL)) as runtime:
        first = runtime.session(id="one")
        assert await read_page(first, 1, "a") == "a"
        assert await read_page(runtime.session(id="two"), 2, "b") == "b"
        assert await read_page(runtime.session(id="one", caller=Caller("other")), 2, "c") == "c"
        assert await read_page(first, 2, "d") == "a"


@pytest.mark.slow
async def test_a_script_gets_only_the_data_and_all_of_it_unless_it_sets_a_limit(site):
    pytest.importorskip("pydantic_monty")
    table = "город;продажи\n" * 5000
    site.pages["/table"] = (200, {"Content-Type": "text/csv"}, table.encode("cp1251"))
    site.pages["/empty"] = (200, {}, b"")
    site.pages["/book"] = (200, {}, documents.workbook(Log=[["row", "x" * 50]] * 2000))
    script = f"""[
        await web_fetch(url="{site.url}/table"),
        await web_fetch(url="{site.url}/table", offset=6, limit=7),
        await web_fetch(url="{site.url}/empty"),
        (await web_fetch(url="{site.url}/book")).count("| row |"),
    ]"""
    async with Runtime(web.skill(), policy=Policy(allow=LOCAL), code=True) as runtime:
        result = await runtime.session().call("run_code", {"code": script})
    assert result.value == [table, "продажи", "", 2000]
