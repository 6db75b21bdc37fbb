"""This module describes a request body as tool arguments, and encodes those arguments as bytes."""

from typing import Any, Literal

import msgspec

from ferrule.core.data import Json, as_table, scalar_text, to_text
from ferrule.sources.openapi.schemas import UNIONS, Schemas, required_names
from ferrule.sources.openapi.spec import as_list
from ferrule.sources.openapi.styles import Style, escaped
from ferrule.sources.openapi.uploads import FILE_SCHEMA, Uploads

Kind = Literal["json", "form", "multipart", "text", "binary"]
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_PREFERRED: tuple[Kind, ...] = ("json", "form", "multipart", "text", "binary")
_TEXT_ENDINGS = ("xml", "yaml", "json", "jsonl", "graphql", "encoded")
_NOT_ONLY_FIELDS = (*UNIONS, "allOf", "patternProperties", "not", "if")


class Body:
    """A Body is an operation's request body, in the media type that suits a tool best."""

    def __init__(self, node: Json, schemas: Schemas) -> None:
        self._schemas = schemas
        offers = []
        for media_type, media in node["content"].items():
            media = schemas.spec.follow(media)
            schema = schemas.with_subtypes(_without_null(as_table(media.get("schema")), node))
            offers.append((_kind(media_type, schema), media_type, schema, media))
        self.kind, self.media_type, schema, media = min(
            offers, key=lambda offer: (_PREFERRED.index(offer[0]), offer[1] != "application/json")
        )
        self.required = node.get("required") is True
        self._encodings = as_table(media.get("encoding"))
        self._file_fields: set[str] = set()
        if self.kind == "multipart":
            schema = self._with_files(schema)
        elif self.kind == "binary":
            schema = FILE_SCHEMA
        elif self.kind == "text":
            text = schema if schema.get("type") == "string" else {"type": "string"}
            schema = text | {"contentMediaType": self.media_type}
        notes = (node.get("description"), schema.get("description"))
        self.schema = schema | {"description": " ".join(dict.fromkeys(str(note) for note in notes if note))}
        if self.kind in ("form", "multipart"):
            self.schema["type"] = "object"

    def fields(self) -> tuple[Json, list[str]]:
        """Return the schemas of the body's fields, and the names of the required ones.

        Both are empty unless the body is a plain object with a fixed set of fields.
        """
        schema = self.schema
        is_open = schema.get("additionalProperties", False) is not False
        is_object = "object" in as_list(schema.get("type", "object"))
        if is_open or not is_object or any(key in schema for key in _NOT_ONLY_FIELDS):
            return {}, []
        properties, required = as_table(schema.get("properties")), required_names(schema)
        if not properties:
            return {}, []
        fields: Json = properties | {name: {} for name in required if name not in properties}
        fields = {name: field for name, field in fields.items() if not self._schemas.is_read_only(field)}
        return fields, [name for name in dict.fromkeys(required) if name in fields]

    def _with_files(self, schema: Json, depth: int = 3) -> Json:
        """Return a multipart schema in which each binary field takes a file."""
        changed = schema | {"properties": dict(as_table(schema.get("properties")))}
        for name, raw in changed["properties"].items():
            field = self._schemas.merged(raw)
            branches = [self._schemas.merged(branch) for key in UNIONS for branch in as_list(field.get(key))]
            note = {"description": f"{field.get('description') or ''} {FILE_SCHEMA['description']}"}
            if any(_is_binary(self._schemas.merged(branch.get("items"))) for branch in (field, *branches)):
                changed["properties"][name] = {"type": "array", "items": FILE_SCHEMA} | note
            elif any(map(_is_binary, (field, *branches))):
                changed["properties"][name] = FILE_SCHEMA | note
            else:
                continue
            self._file_fields.add(name)
        for key in UNIONS:
            if depth and key in schema:
                branches = [self._schemas.merged(branch) for branch in as_list(schema[key])]
                changed[key] = [self._with_files(branch, depth - 1) for branch in branches]
        return changed

    async def encode(self, value: Any, uploads: Uploads) -> tuple[str, bytes]:
        """Return the content type and the encoded body."""
        if self.kind == "json":
            media_type = "application/json" if "*" in self.media_type else self.media_type
            return media_type, msgspec.json.encode(value)
        if self.kind == "text":
            return self.media_type.replace("*", "plain"), (value or "").encode()
        if self.kind == "binary":
            upload = await uploads.get("body", value, self.media_type)
            return upload.media_type, upload.data
        if self.kind == "multipart":
            return await self._multipart(value or {}, uploads)
        pairs = []
        for name, field in as_table(value).items():
            style = self._style(name) or Style("form", explode=True)
            pairs += style.pairs(name, self._as_json_if_needed(name, field), escaped)
        return self.media_type, "&".join(map("=".join, pairs)).encode()

    async def _multipart(self, value: Json, uploads: Uploads) -> tuple[str, bytes]:
        import httpx2

        parts: list[tuple[str, Any]] = []
        # Servers that stream an upload need the other fields first.
        for name in sorted(value, key=lambda name: name in self._file_fields):
            declared = self._declared_type(name)
            style = self._style(name)
            if style and name not in self._file_fields:
                parts += [(key, (None, text, None)) for key, text in style.pairs(name, value[name], str)]
                continue
            for item in as_list(self._as_json_if_needed(name, value[name])):
                if name in self._file_fields:
                    upload = await uploads.get(name, item, declared)
                    parts.append((name, (upload.filename, upload.data, upload.media_type)))
                else:
                    inferred = "application/json" if isinstance(value[name], dict) else None
                    parts.append((name, (None, scalar_text(item), declared.partition(",")[0] or inferred)))
        if not parts:
            return f"{MULTIPART}; boundary=empty", b"--empty--\r\n"
        request = httpx2.Request("POST", "/", files=parts)
        return request.headers["Content-Type"], request.read()

    def _declared_type(self, name: str) -> str:
        return str(as_table(self._encodings.get(name)).get("contentType") or "")

    def _style(self, name: str) -> Style | None:
        encoding = as_table(self._encodings.get(name))
        if encoding.keys().isdisjoint(("style", "explode", "collectionFormat")):
            return None
        return Style.read(encoding, "form", self._schemas.spec.is_swagger)

    def _as_json_if_needed(self, name: str, value: Any) -> Any:
        """Return a field as JSON text if it has no style and is an object, or a list declared as JSON."""
        is_json = isinstance(value, dict) or (isinstance(value, list) and "json" in self._declared_type(name))
        if is_json and name not in self._file_fields and not self._style(name):
            return to_text(value)
        return value


def _without_null(schema: Json, body: Json) -> Any:
    """Remove null from an optional body's schema.

    FastAPI writes an optional body as a union with null, which would hide its fields.
    """
    others = [branch for branch in as_list(schema.get("anyOf")) if branch != {"type": "null"}]
    is_optional = body.get("required") is not True
    if is_optional and len(others) == 1 and "properties" not in schema:
        return others[0]
    return schema


def _is_binary(schema: Json) -> bool:
    if schema.get("type") == "file" or "binary" in (schema.get("format"), schema.get("contentEncoding")):
        return True
    media_type = str(schema.get("contentMediaType", "text/"))
    is_text = media_type.startswith("text/") or "json" in media_type
    return not is_text and not schema.get("contentEncoding")


def _kind(media_type: str, schema: Json) -> Kind:
    essence = media_type.partition(";")[0].strip().lower()
    if _is_binary(schema):
        return "binary"
    if essence.endswith("json") and not essence.endswith("ndjson"):
        return "json"
    if essence in ("*/*", "application/*"):
        return "json" if schema else "binary"
    if essence == FORM and schema.get("type") != "string":
        return "form"
    if essence == MULTIPART:
        return "multipart"
    return "text" if essence.startswith("text/") or essence.endswith(_TEXT_ENDINGS) else "binary"


def swagger_body(parameters: list[Json], consumes: list[str]) -> Json:
    """Convert Swagger 2.0's `body` or `formData` parameters to an OpenAPI 3 request body."""
    for parameter in parameters:
        if parameter["in"] == "body":
            content = {
                media_type: {"schema": parameter.get("schema")}
                for media_type in consumes or ["application/json"]
            }
            return parameter | {"content": content}
    fields = {parameter["name"]: parameter for parameter in parameters if parameter["in"] == "formdata"}
    if not fields:
        return {}
    has_file = any(
        "file" in (parameter.get("type"), as_table(parameter.get("items")).get("type"))
        for parameter in fields.values()
    )
    media_type = MULTIPART if has_file or (MULTIPART in consumes and FORM not in consumes) else FORM
    required = [name for name, parameter in fields.items() if parameter.get("required") is True]
    media = {
        "schema": {
            "properties": {name: parameter.get("schema", parameter) for name, parameter in fields.items()},
            "required": required,
        },
        "encoding": {name: {"collectionFormat": "csv"} | parameter for name, parameter in fields.items()},
    }
    return {"required": bool(required), "content": {media_type: media}}
