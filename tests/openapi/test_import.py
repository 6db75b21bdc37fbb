"""From a file to tools: names, filters, schemas and references."""

import json
import re

import jsonschema_rs
import pytest
from support import data

from ferrule import SetupError, openapi

PATHS = {
    "/pets": {"get": {"operationId": "list pets!", "tags": ["Pets"]}, "post": {"operationId": "same"}},
    "/pets/{id}": {"delete": {"operationId": "same", "tags": ["Pets"]}, "head": {}},
    "/a.b": {"get": {}},
    "/a/b": {"get": {}},
}


def load(paths, version="3.0.3", schemas=None, **options):
    document = {"openapi": version, "paths": paths, "components": {"schemas": schemas}}
    return openapi("api.yaml", document=document, **options)


def posting(schema):
    return {"post": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def tool_for(schema, **options):
    return load({"/x": posting(schema)}, **options).tools["api__post_x"]


def test_every_operation_of_the_real_files_imports():
    index = data("openapi/index.tsv")
    rows = [line.split("\t") for line in index.read_text().splitlines()[1:]]
    for name, count in rows:
        skill = openapi(index.parent / name)
        assert (len(skill.tools), skill.problems) == (int(count), []), name
        for tool in skill.tools.values():
            jsonschema_rs.meta.validate(tool.schema)
            assert tool.validator.is_valid({}) != ("required" in tool.schema)
            used = re.findall(r'"\$ref": "#/\$defs/([^"]+)"', json.dumps(tool.schema))
            assert set(used) == set(tool.schema.get("$defs", ()))
    assert sum(int(count) for _, count in rows) == 1345


def test_names_are_tidy_unique_and_independent_of_order():
    def names(paths):
        return {tool.description: name for name, tool in load(paths).tools.items()}

    found = names(PATHS)
    assert list(found.values())[:4] == [
        "api__list_pets",
        "api__same_post_pets",
        "api__same_delete_pets_id",
        "api__head_pets_id",
    ]
    assert len(found) == 6 and found == names(dict(reversed(PATHS.items())))


async def test_two_operations_with_one_id_are_both_callable(api, call):
    skill = load(PATHS, base_url=api.url)
    await call(skill, {}, "same_post_pets")
    await call(skill, {"id": "1"}, "same_delete_pets_id")
    assert [(request.method, request.target) for request in api.seen] == [
        ("POST", "/pets"),
        ("DELETE", "/pets/1"),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tags": ["pets"]}, ["list_pets", "same_delete_pets_id"]),
        ({"methods": "post"}, ["same_post_pets"]),
        ({"include": ["list*", "HEAD *"]}, ["list_pets", "head_pets_id"]),
        ({"include": ["/pets*"], "exclude": ["same", "api__head*"]}, ["list_pets"]),
    ],
)
def test_filters(options, expected):
    assert list(load(PATHS, **options).tools) == [f"api__{name}" for name in expected]


@pytest.mark.parametrize("options", [{"tags": ["pet"]}, {"methods": ["gett"]}])
def test_a_misspelt_filter_is_an_error(options):
    with pytest.raises(SetupError, match="Did you mean"):
        load(PATHS, **options)


def test_a_glob_that_matches_nothing_is_named():
    assert load(PATHS, exclude=["same", "delte*"]).problems == ["The filter 'delte*' matches no operation."]


def test_the_method_sets_the_flags():
    tools = list(load(PATHS).tools.values())[:4]
    flags = [(tool.read_only, bool(tool.destructive), tool.idempotent) for tool in tools]
    assert flags == [(True, False, True), (False, False, False), (False, True, True), (True, False, True)]
    assert all(tool.imported and tool.untrusted and not tool.open_world for tool in tools)


def test_a_bad_operation_is_named_and_skipped():
    paths = {
        "/dangling": posting({"items": ref("Broken")}),
        "/again": posting({"items": ref("Broken")}),
        "/loop": {"get": {"parameters": [ref("Loop")]}},
        "/nameless": {"get": {"parameters": [{"in": "query", "required": True}]}},
        "/text": {"get": "soon"},
        "/path": {"$ref": "#/nowhere"},
        "/good": {
            "get": {"parameters": [{"name": "", "in": "header"}], "responses": {"200": ref("Absent")}},
            "x-note": 1,
        },
    }
    skill = load(paths, schemas={"Broken": {"items": ref("Absent")}, "Loop": ref("Loop")})
    assert list(skill.tools) == ["api__get_good"]
    assert {re.search(r"/\w+", problem)[0] for problem in skill.problems} == paths.keys() - {"/good"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "nullable": True, "enum": ["a"]}, None, "b"),
        ({"allOf": [ref("Word")], "nullable": True}, None, 1),
        ({**ref("Word"), "type": "integer"}, "a", 1),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"type": "integer", "maximum": "10"}, 10, 99),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1, "a"),
        ({"type": "string", "enum": [1, 2]}, "1", "3"),
        ({"type": "array", "enum": ["a"]}, ["a"], ["b"]),
        ({"type": "Integer", "maxLength": "9", "enum": [], "required": True}, 1, "a"),
        ({"type": "string", "pattern": "(?<name"}, "a", 1),
        ({"type": "string", "pattern": "/^a$/"}, "a", 1),
        ({"type": "string", "pattern": "^a$"}, "a", "b"),
        ({"items": [{"type": "string"}, {"type": "null"}]}, ["a", "b", None], [1]),
        ({"properties": {"a": {"required": True}}}, {"a": 1}, {}),
        ({"properties": {"id": {"readOnly": True}, "a": {}}, "required": ["id", "a"]}, {"a": 1}, {}),
        ({"properties": {"$ref": ref("Word"), "type": ref("Word")}}, {"$ref": "a"}, {"type": 1}),
        (ref("Pet"), {"kind": "cat", "lives": 9}, {"kind": "cat", "lives": "9"}),
        (ref("Pet"), {"kind": "cat"}, {"lives": 9}),
        (ref("Narrow"), 3, 7),
        ({"$ref": "#/components/schemas/Cat/allOf/1/properties/lives"}, 1, "a"),
    ],
)
def test_schemas_mean_what_their_authors_meant(schema, good, bad):
    schemas = {
        "Word": {"type": "string"},
        "Pet": {"oneOf": [ref("Cat")], "required": ["kind"], "discriminator": {"propertyName": "kind"}},
        "Cat": {"allOf": [ref("Pet"), {"properties": {"lives": {"type": "integer"}}}]},
        "Narrow": {"allOf": [{"maximum": 5}, {"maximum": 9}]},
    }
    validator = tool_for({"properties": {"value": schema}}, schemas=schemas).validator
    assert validator.is_valid({"value": good}) and not validator.is_valid({"value": bad})


def test_a_tool_has_only_the_definitions_that_it_uses():
    schemas = {f"S{n}": {"properties": {"a": ref(f"S{n + 1}"), "b": ref(f"S{n + 1}")}} for n in range(2000)}
    schemas |= {"S2000": {"items": ref("S1000")}, "Unused": {}}
    assert tool_for(ref("S1500"), schemas=schemas).schema["$defs"].keys() == {
        f"S{n}" for n in range(1000, 2001)
    }


def test_yaml_is_read_as_openapi_prescribes(tmp_path):
    (tmp_path / "api.yaml").write_text(
        "swagger: 2.0\npaths:\n  /x:\n    get:\n      parameters:\n"
        "      - {name: on, in: query, type: string, enum: [NO, 2020-01-01, 12:30, =]}\n"
    )
    [tool] = openapi(tmp_path / "api.yaml").tools.values()
    assert tool.schema["properties"] == {"on": {"type": "string", "enum": ["NO", "2020-01-01", "12:30", "="]}}


def test_references_reach_files_beside_the_spec_and_no_others(tmp_path, api):
    paths = {
        "/x": {"$ref": "my%20parts/x.json"},
        "/outside": posting({"$ref": "../outside.json"}),
        "/remote": posting({"$ref": f"{api.url}/schema.json"}),
    }
    contents = {
        "outside.json": {},
        "spec/api.json": {"openapi": "3.1.0", "paths": paths, "Word": {"type": "string"}},
        "spec/my parts/x.json": posting({"$ref": "types.json#/Node"}),
        "spec/my parts/types.json": {
            "Node": {"properties": {"next": {"$ref": "#/Node"}, "word": {"$ref": "../api.json#/Word"}}}
        },
    }
    (tmp_path / "spec/my parts").mkdir(parents=True)
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps(content))
    skill = openapi(tmp_path / "spec/api.json")
    is_valid = skill.tools["api__post_x"].validator.is_valid
    assert is_valid({"next": {"word": "a"}}) and not is_valid({"next": {"next": {"word": 1}}})
    assert "outside the folder" in skill.problems[0] and "not fetched" in skill.problems[1] and not api.seen


def test_a_file_at_a_url_reads_its_neighbours_and_nothing_local(tmp_path, api):
    (tmp_path / "local.json").write_text("{}")
    paths = {"/x": {"$ref": "x.yaml"}, "/local": posting({"$ref": (tmp_path / "local.json").as_uri()})}
    api.replies += [("", 401), (json.dumps({"openapi": "3.1.0", "paths": paths}),), ("get: {}",)]
    skill = openapi(f"{api.url}/v1/shop.json", headers={"X-Team": "7"})
    assert list(skill.tools) == ["shop__get_x"] and len(skill.problems) == 1
    sent = [(request.target, request.headers.get("x-team")) for request in api.seen]
    assert sent == [("/v1/shop.json", None), ("/v1/shop.json", "7"), ("/v1/x.yaml", None)]


def test_what_is_no_openapi_file_is_refused(tmp_path, api):
    api.replies += [("", 404), ("<html>Docs</html>",)]
    for source, said in [
        (api.url, "HTTP 404"),
        (api.url, "not an OpenAPI"),
        (tmp_path / "a.json", "cannot be read"),
    ]:
        with pytest.raises(SetupError, match=said):
            openapi(source)


def test_a_method_that_is_written_twice_costs_only_the_repeat():
    skill = load({"/a": {"GET": {}, "get": {}}, "/b": {"GET": {}}})
    assert list(skill.tools) == ["api__get_a", "api__get_b"]
    assert skill.problems == ["GET /a is skipped: GET repeats get"]


def test_a_read_only_property_is_not_required_however_it_is_composed():
    schemas = {"Id": {"readOnly": True}, "Pet": {"properties": {"id": {"allOf": [ref("Id")]}, "name": {}}}}
    needed = {"required": ["id", "name"]}
    pets = {"a": {"allOf": [ref("Pet"), needed]}, "b": {"allOf": [ref("Pet")], **needed}}
    (tool,) = load({"/a": posting({"properties": pets})}, schemas=schemas).tools.values()
    for key in pets:
        assert jsonschema_rs.is_valid(tool.schema, {key: {"name": "Rex"}})
        assert not jsonschema_rs.is_valid(tool.schema, {key: {}})


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://", "http://[::1", "http://127.0.0.1/?a=b"])
def test_a_base_url_that_is_not_one_is_refused(url):
    with pytest.raises(SetupError, match="base_url must"):
        load(PATHS, base_url=url)


def test_an_optional_body_is_whole_or_absent_and_its_schema_stays_small():
    whole = {f"field{n}": 1 for n in range(200)}
    operation = posting({"properties": {name: {} for name in [*whole, "note"]}, "required": list(whole)})
    operation["post"]["requestBody"]["required"] = False
    (tool,) = load({"/a": operation}).tools.values()
    validator = jsonschema_rs.validator_for(tool.schema)
    assert all(map(validator.is_valid, [{}, whole, whole | {"note": 1}]))
    assert not any(map(validator.is_valid, [{"note": 1}, {"field0": 1}, {"field0": 1, "field7": 1}]))
    assert len(json.dumps(tool.schema)) < 10 * len(json.dumps(whole))
