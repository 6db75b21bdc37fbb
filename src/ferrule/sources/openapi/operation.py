"""This module builds the argument schema and the HTTP requests of one OpenAPI operation."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.core.schema.refs import referred
from ferrule.sources.openapi.auth import Auth, chosen
from ferrule.sources.openapi.bodies import FORM, Body, swagger_body
from ferrule.sources.openapi.schemas import Schemas
from ferrule.sources.openapi.spec import Unusable, listing
from ferrule.sources.openapi.styles import Style, escaped, escaped_for_cookie, escaped_lightly
from ferrule.sources.openapi.uploads import Uploads

VARIABLE = re.compile(r"\{([^{}]+)\}")
_DEFAULT_STYLES = {
    "path": "simple",
    "query": "form",
    "querystring": "form",
    "header": "simple",
    "cookie": "form",
}
_CLIENT_HEADERS = {"accept", "content-type", "content-length", "host", "transfer-encoding", "connection"}


class Parameter(Struct, frozen=True):
    place: str
    name: str
    style: Style


class Request(Struct):
    target: str
    """The target is the path and query, which are appended to the server's URL."""
    headers: dict[str, str]
    content: bytes | None


class Operation:
    """An Operation turns a tool's arguments into an HTTP request. Its constructor may raise `Unusable`."""

    def __init__(
        self, path: str, item: Json, node: Json, schemas: Schemas, auth: Auth, headers: Mapping[str, str]
    ) -> None:
        self._spec, self._headers = schemas.spec, {name.lower(): value for name, value in headers.items()}
        # Files tell operations on one path apart with a fragment, or with a fixed query.
        self._path, _, self._query = path.partition("#")[0].partition("?")
        self.security = auth.choices(node)
        self._parameters: dict[str, Parameter] = {}
        self._fields: dict[str, str] = {}
        """This table maps arguments to the body's fields. If it is empty, one argument is the whole body."""
        self._whole_body = ""
        self._properties: Json = {}
        self._required: list[str] = []
        declared = []
        for each in self._declared(item, node):
            if (schemes := auth.stands_for(each, self.security)) is not None:
                # This parameter is a credential. It is sent with the operation's other credentials, or alone.
                given = [scheme for scheme in schemes if scheme.is_given][:1]
                self.security = [given + old for old in self.security] + [[new] for new in schemes]
            elif each["in"] != "header" or each["name"].lower() not in {*_CLIENT_HEADERS, *self._headers}:
                declared.append(each)
        for place in _DEFAULT_STYLES:
            for each in declared:
                if each["in"] == place:
                    self._add_parameter(each, schemas)
        consumes = listing(node.get("consumes", self._spec.root.get("consumes")))
        body = self._spec.follow(node.get("requestBody")) or swagger_body(declared, consumes)
        self._body = Body(body, schemas) if as_table(body.get("content")) else None
        together = self._add_body(self._body) if self._body else {}
        self.schema = schemas.standalone(
            {"type": "object", "properties": self._properties, "required": self._required}
        )
        self.schema.setdefault("properties", {})
        self.schema |= {"additionalProperties": False} | ({"dependentRequired": together} if together else {})
        self._node = node

    def _declared(self, item: Json, node: Json) -> list[Json]:
        """Return the parameters. An operation's override its path's, and the path template overrides both."""
        found: dict[tuple[str, str], Json] = {}
        for raw in listing(item.get("parameters")) + listing(node.get("parameters")):
            each = self._spec.follow(raw)
            place, name = str(each.get("in")).lower(), str(each.get("name") or "")
            if place in (*_DEFAULT_STYLES, "formdata") and name:
                found[place, name.lower() if place == "header" else name] = each | {"in": place, "name": name}
            elif place == "body":
                found[place, ""] = each | {"in": place, "name": name}
            elif name or each.get("required"):  # Exports from Postman have blank rows.
                raise Unusable(
                    f"the parameter {name!r} needs a name and a known `in`, not {each.get('in')!r}"
                )
        in_path = []
        for written in dict.fromkeys(VARIABLE.findall(f"{self._path}?{self._query}")):
            name = written.strip("+*")
            each = found.get(("path", name)) or found.get(("path", written)) or found.pop(("query", name), {})
            spans = {"allowReserved": True} if name != written else {}
            in_path.append(
                (each or {"type": "string"}) | spans | {"in": "path", "name": name, "required": True}
            )
        return in_path + [each for (place, _), each in found.items() if place != "path"]

    def _add_parameter(self, node: Json, schemas: Schemas) -> None:
        place, name = node["in"], node["name"]
        media = next(iter(as_table(node.get("content")).values()), None)
        raw = node.get("schema") or self._spec.follow(media).get("schema") or node
        schema = schemas.merged(raw) | {
            key: node[key] for key in ("description", "deprecated") if node.get(key)
        }
        schema.pop("readOnly", None)
        if not isinstance(schema.get("required"), list):
            schema.pop("required", None)
        argument = self._add_argument(name, place, schema, node.get("required") in (True, "true"))
        style = Style.read(node, _DEFAULT_STYLES[place], self._spec.is_swagger)
        if place == "querystring" and FORM in node.get("content", ()) and schema.get("type") != "string":
            place = "query"  # A form's fields are written as those of an exploded object are.
        self._parameters[argument] = Parameter(place, name, style)

    def _add_body(self, body: Body) -> dict[str, list[str]]:
        """Add the body's arguments. For an optional body, return the fields that each field requires."""
        fields, required = body.fields()
        if not fields:
            schema = {key: each for key, each in body.schema.items() if key != "readOnly"}
            self._whole_body = self._add_argument("body", "request", schema, body.required)
            return {}
        for name, schema in fields.items():
            if as_table(schema).get("required") is True:
                schema = schema | {"required": []}
            self._fields[self._add_argument(name, "body", schema, body.required and name in required)] = name
        needed = [argument for argument, name in self._fields.items() if name in required]
        if body.required or not needed:
            return {}
        # Each field requires the first required one, which requires the rest. Full lists would be quadratic.
        first, *rest = needed
        together = {argument: [first] for argument in self._fields if argument != first}
        return together | {first: rest} if rest else together

    def _add_argument(self, name: str, place: str, schema: Any, required: bool) -> str:
        while name in self._properties:
            name = f"{place}_{name}"
        self._properties[name] = schema
        self._required += [name] * required
        return name

    async def request(self, arguments: Json, uploads: Uploads) -> Request:
        path_values: dict[str, str] = {}
        pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": [], "header": []}
        whole_query = ""
        for argument, each in self._parameters.items():
            value = arguments.get(argument)
            if each.place == "path":
                path_values[each.name] = _path_value(argument, each, value)
            elif value is not None and each.place == "querystring":
                whole_query = each.style.text(each.name, value, escaped)
            elif value is not None and each.place == "header":
                pairs["header"].append((each.name, each.style.text(each.name, value, str)))
            elif value is not None and each.place == "cookie":
                cookie = each.style.pairs(each.name, value, escaped_for_cookie)
                pairs["cookie"] += [(name.replace("=", "%3D"), text) for name, text in cookie]
            elif value is not None:
                escape = escaped_lightly if each.style.reserved else escaped
                pairs["query"] += each.style.pairs(each.name, value, escape)
        for scheme in chosen(self.security):
            # An object's keys become names too, and must not get ahead of the credential.
            others = [pair for pair in pairs.get(scheme.place, ()) if pair[0] != scheme.name]
            sent = escaped(scheme.value) if scheme.place == "query" else scheme.value
            pairs[scheme.place] = [*others, (scheme.name, sent)]
        headers = {"accept": self._accept()} | {name.lower(): value for name, value in pairs["header"]}
        content = None
        if self._body:
            fields = {
                name: arguments[argument] for argument, name in self._fields.items() if argument in arguments
            }
            if fields or self._body.required or self._whole_body in arguments:
                value = arguments.get(self._whole_body, fields)
                headers["content-type"], content = await self._body.encode(value, uploads)
        headers |= self._headers
        if cookies := [*listing(headers.get("cookie")), *map("=".join, pairs["cookie"])]:
            headers["cookie"] = "; ".join(cookies)
        path, fixed = (
            VARIABLE.sub(lambda match: path_values[match[1].strip("+*")], template)
            for template in (self._path, self._query)
        )
        query = "&".join(filter(None, [fixed, whole_query, *map("=".join, pairs["query"])]))
        return Request(f"/{path.removeprefix('/')}{'?' * bool(query)}{query}", headers, content)

    def response_schema(self) -> Json | None:
        """Return the schema of a successful JSON response as it is written, if this file has one."""
        root = self._spec.root
        for status, response in as_table(self._node.get("responses")).items():
            if not str(status).startswith("2"):
                continue
            if isinstance(reference := as_table(response).get("$ref"), str):
                response = referred(root, reference)
            content = as_table(as_table(response).get("content"))
            bodies = [body for media_type, body in content.items() if "json" in str(media_type)]
            if schema := as_table(bodies[0] if bodies else response).get("schema"):
                return {"allOf": [schema]} | {key: root.get(key) for key in ("components", "definitions")}
        return None

    def _accept(self) -> str:
        offered = listing(self._node.get("produces", self._spec.root.get("produces")))
        for status, response in as_table(self._node.get("responses")).items():
            try:
                content = self._spec.follow(response).get("content") if str(status).startswith("2") else None
            except Unusable:
                continue  # A broken response is no reason not to send the request.
            offered = [*offered, *as_table(content)]
        as_json = [each for each in offered if "json" in str(each)]
        return f"{as_json[0]}, */*;q=0.5" if as_json else "*/*"


def _path_value(argument: str, parameter: Parameter, value: Any) -> str:
    """Return an escaped path parameter. `..` is refused, since some servers decode a path before routing."""
    safe = "/" if parameter.style.reserved else ""
    text = parameter.style.text(parameter.name, value, lambda text: quote(text, safe=safe))
    if not text or {".", ".."} & set(re.split(r"[/\\]", unquote(text))):
        raise ToolError(
            f"{argument}: a value that is empty or holds a `.` or `..` step would reach another path."
        )
    return text
