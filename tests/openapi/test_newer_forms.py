"""Subtypes, shared folders, OpenAPI 3.2, and the user's network settings."""

import json
import socket
import ssl
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trustme

from ferrule import openapi

V32 = {"openapi": "3.2.0"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def taking(schema):
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


PARCELS = {
    "Parcel": {
        "required": ["kind"],
        "properties": {"kind": {"type": "string"}},
        "discriminator": {"propertyName": "kind", "mapping": {"box": "Box", "gone": "#/nowhere"}},
    },
    "Box": {"allOf": [ref("Parcel"), {"properties": {"depth": {"type": "integer"}}, "required": ["depth"]}]},
    "Crate": {"allOf": [ref("Box"), {"properties": {"inside": ref("Parcel")}}]},
    "Tube": {"allOf": [ref("Parcel"), {"properties": {"length": {"type": "number"}}}]},
}


async def test_the_fields_of_subtypes_are_shown_and_sent(one, call, api):
    skill = one(taking(ref("Parcel")), method="post", root={"components": {"schemas": PARCELS}})
    schema = skill.tools["api__op"].schema
    assert schema["required"] == ["kind"] and "length" in schema["$defs"]["Parcel"]["properties"]
    assert (
        schema["properties"]["depth"]["description"] == "Only where kind is box (required), Crate (required)."
    )
    await call(skill, {"kind": "Crate", "depth": "3", "inside": {"kind": "Tube", "length": 2}})
    assert json.loads(api.seen[0].body) == {
        "kind": "Crate",
        "depth": 3,
        "inside": {"kind": "Tube", "length": 2},
    }


def test_a_subtype_has_its_childrens_fields_and_not_its_siblings(one):
    skill = one(taking({"allOf": [ref("Box")]}), method="post", root={"components": {"schemas": PARCELS}})
    assert skill.tools["api__op"].schema["properties"].keys() == {"kind", "depth", "inside"}


@pytest.mark.parametrize(
    ("target", "problem"),
    [("common/a.json", None), (".private/a.json", "hidden"), ("../a.json", "outside the folder")],
)
def test_a_reference_may_lead_anywhere_in_the_workspace(tmp_path, target, problem):
    workspace = tmp_path / "workspace"
    document = {**V32, "paths": {"/x": {"post": taking({"$ref": f"../{target}"})}}}
    for name, content in {"shop/api.json": document, target: {"properties": {"colour": {}}}}.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(json.dumps(content))
    skill = openapi(workspace / "shop/api.json", root=workspace)
    if problem:
        assert problem in skill.problems[0] and not skill.tools
    else:
        assert "colour" in skill.tools["api__post_x"].schema["properties"]


async def test_query_and_additional_operations(api, call):
    media = {"mediaTypes": {"Search": {"schema": {"properties": {"word": {"type": "string"}}}}}}
    body = {"content": {"application/json": {"$ref": "#/components/mediaTypes/Search"}}}
    item = {"query": {"requestBody": body}, "additionalOperations": {"COPY": {}, "A B": {}}}
    skill = openapi(
        "api.json", document={**V32, "paths": {"/x": item}, "components": media}, base_url=api.url
    )
    assert [tool.read_only for tool in skill.tools.values()] == [True, False] and "A B /x" in skill.problems[
        0
    ]
    await call(skill, {"word": "a"}, "query_x")
    await call(skill, {}, "copy_x")
    assert [(request.method, request.body) for request in api.seen] == [
        ("QUERY", b'{"word":"a"}'),
        ("COPY", b""),
    ]


@pytest.mark.parametrize(
    ("media_type", "query"),
    [("application/x-www-form-urlencoded", "a=b%26c"), ("application/json", "%7B%22a%22%3A%22b%26c%22%7D")],
)
async def test_a_parameter_that_is_the_whole_query(one, call, api, media_type, query):
    parameter = {"name": "q", "in": "querystring", "content": {media_type: {"schema": {"type": "object"}}}}
    await call(one({"parameters": [parameter]}, root=V32), {"q": {"a": "b&c"}})
    assert api.seen[0].target == f"/x?{query}"


@pytest.mark.skipif(sys.platform == "darwin", reason="its loopback has one address")
async def test_requests_go_through_the_users_proxy(one, call, api, other_api, monkeypatch):
    monkeypatch.setenv("http_proxy", other_api.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    await call(one({}))
    assert api.seen and not other_api.seen  # A proxy could not reach this machine.
    with socket.create_server(("127.0.0.2", 0)) as elsewhere:
        address = f"127.0.0.2:{elsewhere.getsockname()[1]}"
        await call(one({}, base_url=f"http://{address}", timeout=10))
    assert other_api.seen[0].headers["host"] == address


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"])
async def test_the_users_certificates_are_trusted(one, call, tmp_path, monkeypatch, variable):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x").write_text("over TLS")
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = await call(one({}, base_url=f"https://127.0.0.1:{server.server_port}"))
    assert result.value == "over TLS"
