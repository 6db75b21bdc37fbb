"""What a real server receives."""

import json
from email import message_from_bytes
from urllib.parse import parse_qs, unquote

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from ferrule.builtin import files
from ferrule.sources.openapi.styles import Style, escaped
from ferrule.testing import Client

LIST, MAP = ["blue", "black"], {"R": 1, "G": 2}
SWAGGER = {"swagger": "2.0"}
BINARY = {"type": "string", "format": "binary"}


def body(media_type, schema, required=True, **more):
    return {"requestBody": {"required": required, "content": {media_type: {"schema": schema, **more}}}}


def parts(request):
    message = message_from_bytes(
        f"Content-Type: {request.headers['content-type']}\n\n".encode() + request.body
    )
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["content-type"],
            part.get_payload(decode=True),
        )
        for part in message.get_payload()
    ]


@pytest.fixture
def app(api):
    """The skill of the file that FastAPI itself writes."""
    return ferrule.openapi(f"{api.url}/openapi.json", name="api")


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "expected"),
    [
        ("path", None, None, "a b/c?#%é", "a%20b%2Fc%3F%23%25%C3%A9"),
        ("path", "simple", False, ["a,b", "c"], "a%2Cb,c"),
        ("path", "simple", False, MAP, "R,1,G,2"),
        ("path", "simple", True, MAP, "R=1,G=2"),
        ("path", "label", False, "blue", ".blue"),
        ("path", "label", False, LIST, ".blue,black"),
        ("path", "label", True, LIST, ".blue.black"),
        ("path", "label", True, MAP, ".R=1.G=2"),
        ("path", "matrix", False, "", ";c"),
        ("path", "matrix", False, LIST, ";c=blue,black"),
        ("path", "matrix", True, LIST, ";c=blue;c=black"),
        ("path", "matrix", False, MAP, ";c=R,1,G,2"),
        ("path", "matrix", True, MAP, ";R=1;G=2"),
        ("query", None, None, "a&b=c+d", "?c=a%26b%3Dc%2Bd"),
        ("query", None, None, False, "?c=false"),
        ("query", None, None, 0, "?c=0"),
        ("query", None, None, 7.0, "?c=7"),
        ("query", None, None, "", "?c="),
        ("query", None, None, None, ""),
        ("query", None, None, LIST, "?c=blue&c=black"),
        ("query", None, None, MAP, "?R=1&G=2"),
        ("query", "form", False, LIST, "?c=blue,black"),
        ("query", "form", False, MAP, "?c=R,1,G,2"),
        ("query", "spaceDelimited", None, LIST, "?c=blue%20black"),
        ("query", "pipeDelimited", None, LIST, "?c=blue%7Cblack"),
        ("query", "deepObject", True, {"R": 1, "a": {"b": [2]}}, "?c%5BR%5D=1&c%5Ba%5D%5Bb%5D%5B0%5D=2"),
        ("header", None, None, "a b", "a b"),
        ("header", None, None, LIST, "blue,black"),
        ("header", "simple", True, MAP, "R=1,G=2"),
        ("cookie", None, None, "a; admin=1", "c=a%3B%20admin=1"),
        ("cookie", "form", False, LIST, "c=blue,black"),
        ("cookie", "form", True, MAP, "R=1; G=2"),
    ],
)
async def test_styles(api, one, call, location, style, explode, value, expected):
    parameter = {"name": "c", "in": location}
    if style is not None:
        parameter["style"] = style
    if explode is not None:
        parameter["explode"] = explode
    skill = one({"parameters": [parameter]}, "/x/{c}" if location == "path" else "/x/")
    assert (await call(skill, {"c": value})).text == "ok"
    [request] = api.seen
    header = request.headers.get("cookie" if location == "cookie" else "c")
    assert (request.target.removeprefix("/x/") or header or "") == expected


@given(st.text(), st.lists(st.text(), min_size=1))
def test_any_text_arrives_as_it_was(name, values):
    query = "&".join(map("=".join, Style("form", True).pairs(name, values, escaped)))
    assert parse_qs(query, keep_blank_values=True) == {name: values}
    assert list(map(unquote, Style("simple", False).text(name, values, escaped).split(","))) == values


@pytest.mark.parametrize(
    ("format", "expected"),
    [("csv", "a,b"), ("ssv", "a%20b"), ("tsv", "a%09b"), ("pipes", "a%7Cb"), ("multi", "a&c=b")],
)
async def test_swagger_collection_formats(api, one, call, format, expected):
    parameter = {"name": "c", "type": "array", "items": {"type": "string"}, "collectionFormat": format}
    skill = one({"parameters": [parameter | {"in": "query"}, parameter | {"in": "formData"}]}, root=SWAGGER)
    await call(skill, {"c": ["a", "b"], "body_c": ["a", "b"]})
    assert (api.seen[0].target, api.seen[0].body.decode()) == (f"/x?c={expected}", f"c={expected}")


async def test_json_and_reserved_parameters_and_odd_paths(api, one, call):
    parameters = [
        {"name": "filter", "in": "query", "content": {"application/json": {"schema": {"type": "object"}}}},
        {"name": "next", "in": "query", "allowReserved": True},
        {"name": "unsent", "in": "query", "schema": {"default": 3}},
    ]
    skill = one({"parameters": parameters}, "/v1/{+name}/{undeclared}?fixed=1#second")
    await call(skill, {"name": "a/b c", "undeclared": "d", "filter": {"a": 1}, "next": "/a?b&c#"})
    assert api.seen[0].target == "/v1/a/b%20c/d?fixed=1&filter=%7B%22a%22%3A1%7D&next=/a?b%26c%23"


@pytest.mark.parametrize("value", ["../admin", "..", ".", "", "a/../b", "..\\admin"])
async def test_a_path_value_cannot_reach_another_path(api, one, call, value):
    result = await call(one({}, "/users/{id}"), {"id": value})
    assert result.is_error and "another path" in result.text and not api.seen


async def test_a_header_value_cannot_start_another(api, one, call):
    result = await call(one({"parameters": [{"name": "a", "in": "header"}]}), {"a": "x\r\nAdmin: 1"})
    assert result.is_error and "line break" in result.text and not api.seen


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("count_folders", {"name": "a", "folders": [{"name": "b", "folders": [{"name": "c"}]}]}, 3),
        ("add", {"body": [1, 2]}, 3),
        ("add", {"body": "[1, 2]"}, 3),
        ("move", {"id": 1, "body_id": "2"}, {"from": 1, "to": 2, "note": "unset"}),
        ("move", {"id": 1, "body_id": 2, "note": None}, {"from": 1, "to": 2, "note": None}),
        ("search", {"tags": ["a b", "é"], "x-trace": "t", "theme": "dark"}, [["a b", "é"], 5, "t", "dark"]),
        ("login", {"user": "a&b=c", "roles": ["x", "y"]}, ["a&b=c", ["x", "y"]]),
        ("upload", {"file": "hi", "note": "n"}, ["n", ["file", "application/octet-stream", "6869"]]),
        (
            "upload",
            {"file": {"base64": "AP8=", "filename": "a.png"}, "more": ['{"text": "", "filename": "b.txt"}']},
            ["", ["a.png", "image/png", "00ff"], ["b.txt", "text/plain", ""]],
        ),
    ],
)
async def test_fastapi_understands(app, call, name, arguments, expected):
    assert (await call(app, arguments, name)).value == expected


@pytest.mark.parametrize(
    ("arguments", "said"), [({"limt": 3}, "Did you mean 'limit'"), ({"limit": 99}, "10")]
)
async def test_wrong_arguments_send_nothing(api, app, call, arguments, said):
    result = await call(app, arguments, "search")
    assert result.is_error and said in result.text and not api.seen


@pytest.mark.parametrize(
    ("media_type", "schema", "value", "sent_type", "sent"),
    [
        ("application/json", {"type": "string"}, "a", "application/json", b'"a"'),
        ("application/json-patch+json", {"type": "array"}, [], "application/json-patch+json", b"[]"),
        ("*/*", {"type": "object"}, {"a": 1}, "application/json", b'{"a":1}'),
        ("text/csv", {"type": "string"}, "é,b", "text/csv", "é,b".encode()),
        ("application/xml", {"type": "object"}, "<a/>", "application/xml", b"<a/>"),
        ("application/octet-stream", {}, {"base64": "AP8="}, "application/octet-stream", b"\0\xff"),
        ("image/*", BINARY, {"base64": "AP8=", "filename": "a.gif"}, "image/gif", b"\0\xff"),
        ("application/x-www-form-urlencoded", {}, {"a": {"b": 1}}, None, b"a=%7B%22b%22%3A1%7D"),
    ],
)
async def test_whole_bodies(api, one, call, media_type, schema, value, sent_type, sent):
    await call(one(body(media_type, schema), method="post"), {"body": value})
    assert (api.seen[0].headers["content-type"], api.seen[0].body) == (sent_type or media_type, sent)


async def test_an_optional_body_is_whole_or_absent(api, one, call):
    skill = one(
        body("application/json", {"properties": {"a": {}, "b": {}}, "required": ["a"]}, required=False)
    )
    assert "a: is required" in (await call(skill, {"b": 1})).text
    await call(skill)
    await call(skill, {"a": 1})
    assert [request.body for request in api.seen] == [b"", b'{"a":1}']


async def test_multipart_fields(api, one, call):
    schema = {"allOf": [{"properties": {"file": BINARY}}, {"properties": {"meta": {}, "ids": {}, "csv": {}}}]}
    encoding = {"csv": {"explode": False}, "file": {"contentType": "image/png"}}
    skill = one(body("multipart/form-data", schema, encoding=encoding), method="post")
    await call(skill, {"file": "x", "meta": {"a": 1}, "ids": [1, 2], "csv": LIST})
    assert parts(api.seen[0]) == [
        ("meta", None, "application/json", b'{"a":1}'),
        ("ids", None, None, b"1"),
        ("ids", None, None, b"2"),
        ("csv", None, None, b"blue,black"),
        ("file", "file", "image/png", b"x"),
    ]


async def test_swagger_bodies(api, one, call):
    file = {"name": "f", "in": "formData", "type": "file", "required": True}
    await call(one({"parameters": [file]}, method="post", root=SWAGGER), {"f": "x"})
    pet = {"name": "pet", "in": "body", "schema": {"properties": {"age": {"type": "integer"}}}}
    await call(one({"parameters": [pet]}, method="post", root=SWAGGER), {"age": "3"})
    assert parts(api.seen[0]) == [("f", "f", "application/octet-stream", b"x")]
    assert json.loads(api.seen[1].body) == {"age": 3}


async def test_an_upload_by_path_obeys_the_files_skill(app, call, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    for name in ("a.txt", ".env", "denied.txt", "../outside.txt"):
        (root / name).write_text("hi")
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    policy = ferrule.Policy("bypass", deny=["read_file(denied.txt)"])
    async with Client([app, files.skill()], policy=policy, root=root) as client:
        result = await client.call("api__upload", file={"path": "a.txt"})
        assert result.value == ["", ["a.txt", "text/plain", "6869"]] and result.private
        for name in (".env", "denied.txt", "../outside.txt", "link.txt"):
            assert (await client.call("api__upload", file={"path": name})).refused, name
        assert "path or the content" in (await client.call("api__upload", file="a.txt")).text
        assert "exactly one" in (await client.call("api__upload", file={"filename": "a"})).text
    alone = await call(app, {"file": {"path": "a.txt"}}, "upload", root=root)
    assert alone.refused and "needs the files skill" in alone.text


def test_the_command_line_reads_freely_and_asks_before_a_write(api):
    spec = f"{api.url}/openapi.json"
    read = support.ferrule("call", spec, "openapi__search", "tags=a", "limit=2")
    assert json.loads(read.stdout) == [["a"], 2, "", ""]
    write = ("call", spec, "openapi__add", "body=1", "body=2")
    assert support.ferrule(*write).returncode == 3
    assert support.ferrule(*write, "--allow", "openapi__add").stdout == "3\n"


async def test_a_whole_number_in_a_multipart_field_has_no_point(api, one, call):
    content = {"multipart/form-data": {"schema": {"properties": {"count": {"type": "integer"}}}}}
    await call(one({"requestBody": {"content": content}}, method="post"), {"count": 7.0})
    assert b"\r\n\r\n7\r\n" in api.seen[0].body


async def test_a_path_value_cannot_reach_another_operation(api, call):
    paths = {
        path: {"get": {"operationId": name}}
        for name, path in {"op": "/users/{id}", "keys": "/users/{id}/keys", "me": "/users/me"}.items()
    }
    document = {"openapi": "3.1.0", "paths": paths}
    skill = ferrule.openapi("api.json", document=document, base_url=api.url, exclude=["keys"])
    assert "which is GET /users/{id}/keys" in (await call(skill, {"id": "bob/keys"})).text
    assert "which is GET /users/me" in (await call(skill, {"id": "me"})).text
    assert not api.seen
    await call(skill, {"id": "group/bob"})
    await call(skill, name="me")
    assert [request.target for request in api.seen] == ["/users/group%2Fbob", "/users/me"]


async def test_a_template_with_an_ending_is_told_from_one_without(api, call):
    paths = {
        "/pulls/{id}": {"get": {"operationId": "op"}},
        "/pulls/{id}.{kind}": {"get": {"operationId": "diff"}},
    }
    skill = ferrule.openapi("api.json", document={"openapi": "3.1.0", "paths": paths}, base_url=api.url)
    assert "which is GET /pulls/{id}.{kind}" in (await call(skill, {"id": "1.diff"})).text
    await call(skill, {"id": "1", "kind": "diff"}, name="diff")
    assert [request.target for request in api.seen] == ["/pulls/1.diff"]


async def test_a_cookie_is_escaped_only_where_it_must_be(one, call, api):
    skill = one({"parameters": [{"name": "c", "in": "cookie", "schema": {"type": "string"}}]})
    for value in ("ann@example.com/a+b==", 'a; admin="1"'):
        await call(skill, {"c": value})
    cookies = [request.headers["cookie"] for request in api.seen]
    assert cookies == ["c=ann@example.com/a+b==", "c=a%3B%20admin=%221%22"]


async def test_a_body_that_may_be_left_out_still_has_its_fields_checked(one, call):
    item = {"type": "object", "properties": {"price": {"type": "number"}}}
    skill = one(body("application/json", {"anyOf": [item, {"type": "null"}]}, required=False), method="post")
    assert "prise: unknown key. Did you mean 'price'?" in (await call(skill, {"prise": 3})).text


async def test_a_nested_schema_can_extend_a_closed_one(one, call, api):
    base = {"$ref": "#/components/schemas/Base"}
    extended = {"allOf": [base, {"properties": {"more": {"type": "integer"}}}]}
    schemas = {"Base": {"properties": {"id": {}, "child": extended}, "additionalProperties": False}}
    operation = body("application/json", {"properties": {"item": extended}})
    skill = one(operation, method="post", root={"components": {"schemas": schemas}})
    item = {"id": 1, "more": 2, "child": {"more": 3}}
    assert not (await call(skill, {"item": item})).is_error
    assert json.loads(api.seen[0].body) == {"item": item}
    assert "item.child.moer: unknown key" in (await call(skill, {"item": {"child": {"moer": 3}}})).text


@pytest.mark.parametrize("filter", ["include", "tags", "methods"])
def test_an_empty_filter_keeps_nothing(one, filter):
    assert one({}, **{filter: []}).tools == {}
