"""This module builds the argument schema and the HTTP requests of one OpenAPI operation."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.core.schema.refs import reference_of, resolve_local
from ferrule.sources.openapi.auth import Auth, Scheme, satisfied_schemes
from ferrule.sources.openapi.bodies import FORM, Body, swagger_body
from ferrule.sources.openapi.schemas import Schemas
from ferrule.sources.openapi.spec import VARIABLE, Unusable, as_list
from ferrule.sources.openapi.styles import Style, escaped, escaped_for_cookie, escaped_lightly
from ferrule.sources.openapi.uploads import Uploads

_DEFAULT_STYLES = {
    "path": "simple",
    "query": "form",
    "querystring": "form",
    "header": "simple",
    "cookie": "form",
}
_CLIENT_HEADERS = {"accept", "content-type", "content-length", "host", "transfer-encoding", "connection"}


class Parameter(Struct, frozen=True):
    location: str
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
        self._spec = schemas.spec
        self._node = node
        self._headers = {name.lower(): value for name, value in headers.items()}
        # Files tell operations on one path apart with a fragment, or with a fixed query.
        self._path, _, self._query = path.partition("#")[0].partition("?")
        self.security = auth.choices(node)
        self._parameters: dict[str, Parameter] = {}
        self._fields: dict[str, str] = {}
        """This table maps arguments to the body's fields. If it is empty, one argument is the whole body."""
        self._whole_body_argument = ""
        self._properties: Json = {}
        self._required: list[str] = []
        self._dependent_required: dict[str, list[str]] = {}

        parameters = self._without_credentials(self._declared_parameters(item, node), auth)
        for location in _DEFAULT_STYLES:
            for parameter in parameters:
                if parameter["in"] == location:
                    self._add_parameter(parameter, schemas)
        consumes = as_list(node.get("consumes", self._spec.root.get("consumes")))
        body = self._spec.follow(node.get("requestBody")) or swagger_body(parameters, consumes)
        self._body = Body(body, schemas) if as_table(body.get("content")) else None
        if self._body:
            self._add_body(self._body)

        self.schema = schemas.standalone(
            {"type": "object", "properties": self._properties, "required": self._required}
        )
        self.schema.setdefault("properties", {})
        self.schema["additionalProperties"] = False
        if self._dependent_required:
            self.schema["dependentRequired"] = self._dependent_required

    def _without_credentials(self, parameters: list[Json], auth: Auth) -> list[Json]:
        """Return the parameters that the model sets. Any that is a credential goes into `security`."""
        reserved_headers = {*_CLIENT_HEADERS, *self._headers}
        kept = []
        for parameter in parameters:
            schemes = auth.schemes_for(parameter, self.security)
            if schemes is not None:
                # The credential is sent with the operation's other credentials, or alone.
                given = [scheme for scheme in schemes if scheme.is_given][:1]
                together = [given + choice for choice in self.security]
                self.security = together + [[scheme] for scheme in schemes]
            elif parameter["in"] != "header" or parameter["name"].lower() not in reserved_headers:
                kept.append(parameter)
        return kept

    def _declared_parameters(self, item: Json, node: Json) -> list[Json]:
        """Return the parameters. An operation's override its path's, and the path template overrides both."""
        declared: dict[tuple[str, str], Json] = {}
        for raw in as_list(item.get("parameters")) + as_list(node.get("parameters")):
            parameter = self._spec.follow(raw)
            location = str(parameter.get("in")).lower()
            name = str(parameter.get("name") or "")
            normalised = parameter | {"in": location, "name": name}
            if location in (*_DEFAULT_STYLES, "formdata") and name:
                declared[location, name.lower() if location == "header" else name] = normalised
            elif location == "body":
                declared[location, ""] = normalised
            elif name or parameter.get("required"):  # Exports from Postman have blank rows.
                raise Unusable(
                    f"the parameter {name!r} needs a name and a known `in`, not {parameter.get('in')!r}"
                )
        in_path = []
        for variable in dict.fromkeys(VARIABLE.findall(f"{self._path}?{self._query}")):
            name = variable.strip("+*")
            parameter = (
                declared.get(("path", name))
                or declared.get(("path", variable))
                or declared.pop(("query", name), {"type": "string"})
            )
            parameter = parameter | {"in": "path", "name": name, "required": True}
            if name != variable:  # `{+path}` and `{path*}` may span several segments.
                parameter["allowReserved"] = True
            in_path.append(parameter)
        return in_path + [parameter for parameter in declared.values() if parameter["in"] != "path"]

    def _add_parameter(self, node: Json, schemas: Schemas) -> None:
        location, name = node["in"], node["name"]
        media = next(iter(as_table(node.get("content")).values()), None)
        raw = node.get("schema") or self._spec.follow(media).get("schema") or node
        schema = schemas.merged(raw) | {
            key: node[key] for key in ("description", "deprecated") if node.get(key)
        }
        schema.pop("readOnly", None)
        if not isinstance(schema.get("required"), list):
            schema.pop("required", None)
        argument = self._add_argument(name, location, schema, node.get("required") in (True, "true"))
        style = Style.read(node, _DEFAULT_STYLES[location], self._spec.is_swagger)
        if location == "querystring" and FORM in node.get("content", ()) and schema.get("type") != "string":
            location = "query"  # A form's fields are written as those of an exploded object are.
        self._parameters[argument] = Parameter(location, name, style)

    def _add_body(self, body: Body) -> None:
        """Add an argument for each of the body's fields, or else one for the whole body."""
        fields, required = body.fields()
        if not fields:
            schema = {key: value for key, value in body.schema.items() if key != "readOnly"}
            self._whole_body_argument = self._add_argument("body", "request", schema, body.required)
            return
        for name, schema in fields.items():
            if as_table(schema).get("required") is True:
                schema = schema | {"required": []}
            argument = self._add_argument(name, "body", schema, body.required and name in required)
            self._fields[argument] = name
        needed = [argument for argument, name in self._fields.items() if name in required]
        if body.required or not needed:
            return
        # Once any field of an optional body is given, its required fields are needed. Each field requires the
        # first of them, which requires the rest, because full lists would be quadratic.
        first, *rest = needed
        self._dependent_required = {argument: [first] for argument in self._fields if argument != first}
        if rest:
            self._dependent_required[first] = rest

    def _add_argument(self, name: str, location: str, schema: Any, required: bool) -> str:
        while name in self._properties:
            name = f"{location}_{name}"
        self._properties[name] = schema
        if required:
            self._required.append(name)
        return name

    async def request(self, arguments: Json, uploads: Uploads) -> Request:
        values = _EncodedValues()
        for argument, parameter in self._parameters.items():
            values.add(argument, parameter, arguments.get(argument))
        for scheme in satisfied_schemes(self.security):
            values.add_credential(scheme)

        headers = {"accept": self._accept_header}
        headers |= {name.lower(): value for name, value in values.pairs["header"]}
        content = None
        if self._body:
            fields = {
                name: arguments[argument] for argument, name in self._fields.items() if argument in arguments
            }
            if fields or self._body.required or self._whole_body_argument in arguments:
                body = arguments.get(self._whole_body_argument, fields)
                headers["content-type"], content = await self._body.encode(body, uploads)
        headers |= self._headers
        cookies = as_list(headers.get("cookie")) + values.assignments("cookie")
        if cookies:
            headers["cookie"] = "; ".join(cookies)

        target = "/" + values.fill_in(self._path).removeprefix("/")
        query_parts = [values.fill_in(self._query), values.whole_query, *values.assignments("query")]
        if any(query_parts):
            target += "?" + "&".join(filter(None, query_parts))
        return Request(target, headers, content)

    def response_schema(self) -> Json | None:
        """Return the schema of a successful JSON response as it is written, if this file has one."""
        root = self._spec.root
        for status, response in as_table(self._node.get("responses")).items():
            if not str(status).startswith("2"):
                continue
            if reference := reference_of(response):
                response = resolve_local(root, reference)
            content = as_table(as_table(response).get("content"))
            bodies = [body for media_type, body in content.items() if "json" in str(media_type)]
            if schema := as_table(bodies[0] if bodies else response).get("schema"):
                return {"allOf": [schema]} | {key: root.get(key) for key in ("components", "definitions")}
        return None

    @cached_property
    def _accept_header(self) -> str:
        offered = list(as_list(self._node.get("produces", self._spec.root.get("produces"))))
        for status, response in as_table(self._node.get("responses")).items():
            if str(status).startswith("2"):
                with suppress(Unusable):  # A broken response is no reason not to send the request.
                    offered.extend(as_table(self._spec.follow(response).get("content")))
        json_types = [media_type for media_type in offered if "json" in str(media_type)]
        return f"{json_types[0]}, */*;q=0.5" if json_types else "*/*"


class _EncodedValues:
    """_EncodedValues collects the parameters and credentials of one request, escaped for their locations."""

    def __init__(self) -> None:
        self._path_values: dict[str, str] = {}
        self.pairs: dict[str, list[tuple[str, str]]] = {"query": [], "cookie": [], "header": []}
        self.whole_query = ""

    def add(self, argument: str, parameter: Parameter, value: Any) -> None:
        name, style = parameter.name, parameter.style
        if parameter.location == "path":
            self._path_values[name] = _path_value(argument, parameter, value)
        elif value is None:
            return
        elif parameter.location == "querystring":
            self.whole_query = style.text(name, value, escaped)
        elif parameter.location == "header":
            self.pairs["header"].append((name, style.text(name, value, str)))
        elif parameter.location == "cookie":
            for key, text in style.pairs(name, value, escaped_for_cookie):
                self.pairs["cookie"].append((key.replace("=", "%3D"), text))
        else:
            self.pairs["query"] += style.pairs(name, value, escaped_lightly if style.reserved else escaped)

    def add_credential(self, scheme: Scheme) -> None:
        # An object's keys become names too, and must not get ahead of the credential.
        others = [pair for pair in self.pairs.get(scheme.location, ()) if pair[0] != scheme.name]
        value = escaped(scheme.value) if scheme.location == "query" else scheme.value
        self.pairs[scheme.location] = [*others, (scheme.name, value)]

    def assignments(self, location: str) -> list[str]:
        return [f"{name}={value}" for name, value in self.pairs[location]]

    def fill_in(self, template: str) -> str:
        return VARIABLE.sub(lambda match: self._path_values[match[1].strip("+*")], template)


def _path_value(argument: str, parameter: Parameter, value: Any) -> str:
    """Return an escaped path parameter. `..` is refused, since some servers decode a path before routing."""
    safe = "/" if parameter.style.reserved else ""
    text = parameter.style.text(parameter.name, value, lambda text: quote(text, safe=safe))
    if not text or {".", ".."} & set(re.split(r"[/\\]", unquote(text))):
        raise ToolError(
            f"{argument}: a value that is empty or holds a `.` or `..` step would reach another path."
        )
    return text
