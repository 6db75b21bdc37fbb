from __future__ import annotations

import enum
import functools
import sqlite3
from collections import UserString
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NotRequired, TypedDict, TypeVar
from uuid import UUID

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr, model_validator
from typing_extensions import TypeAliasType

from ferrule import Audio, Context, DefinitionError, Image, Parameter, Result, Skill, Tool
from ferrule.core.names import legal_name
from ferrule.testing import Client


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Node:
    name: Annotated[str, "What it is called"]
    children: list[Node] = field(default_factory=list)


@dataclass
class Point:
    x: int


T = TypeVar("T")


@dataclass
class Boxed(Generic[T]):
    count: Annotated[int, Field(ge=0)]


class Options(TypedDict):
    depth: int
    where: NotRequired[Path]


class Order(BaseModel):
    quantity: int = Field(gt=0)
    due: date | None = None
    parts: list[Order] = []


@pydantic.dataclasses.dataclass
class Even:
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "must be even"
        return number


def echo_skill(annotation):
    def echo(value):
        seen.append(value)
        return value

    seen, skill = [], Skill("echo")
    echo.__annotations__ = {"value": annotation, "return": annotation}
    skill.tool(echo)
    return skill, seen


@pytest.mark.parametrize(
    ("annotation", "sent", "received"),
    [
        (int, 3, 3),
        (int, 3.0, 3),
        (float, 3, 3.0),
        (bool, True, True),
        (str | None, "null", "null"),
        (int | str, "7", "7"),
        (int | None, None, None),
        (bytes, "aGk=", b"hi"),
        (list[int], [1], [1]),
        (set[str], ["a"], {"a"}),
        (tuple[int, str], [1, "a"], (1, "a")),
        (dict[int, Colour], {"1": "red"}, {1: Colour.RED}),
        (Literal["a", 2], 2, 2),
        (date, "2027-01-02", date(2027, 1, 2)),
        (datetime, "2027-01-02T03:04:05", datetime(2027, 1, 2, 3, 4, 5)),
        (timedelta, "PT90S", timedelta(seconds=90)),
        (Decimal, 5, Decimal(5)),
        (list[int], [3.0], [3]),
        (Decimal, "1.10", Decimal("1.10")),
        (UUID, str(UUID(int=5)), UUID(int=5)),
        (Path, "a/b", Path("a/b")),
        (list[Path] | None, ["a"], [Path("a")]),
        (Node, {"name": "a", "children": [{"name": "b"}]}, Node("a", [Node("b")])),
        (Node | Point, {"x": 1}, Point(1)),
        (Options, {"depth": 1, "where": "x"}, {"depth": 1, "where": Path("x")}),
        (Order, {"quantity": 1, "parts": [{"quantity": 2}]}, Order(quantity=1, parts=[Order(quantity=2)])),
        (list[Even], [{"number": 2}], [Even(2)]),
        (Any, {"a": [1]}, {"a": [1]}),
    ],
)
async def test_a_type_arrives_as_itself_and_can_be_returned(annotation, sent, received):
    skill, seen = echo_skill(annotation)
    async with Client(skill) as client:
        result = await client.call("echo", value=sent)
    assert not result.is_error, result.text
    assert seen == [received]
    assert type(seen[0]) is type(received)
    assert result.value == received


@pytest.mark.parametrize(
    ("annotation", "sent", "message"),
    [
        (date, "2027-13-01", "value: Invalid RFC3339 encoded date"),
        (list[UUID], ["x"], "value[0]: Invalid UUID"),
        (datetime, "20240101", "value: Invalid RFC3339 encoded datetime"),
        (Boxed[int], {"count": -1}, "value.count"),
        (TypeAliasType("Positive", Annotated[int, Field(gt=0)]), -5, "value"),
        (Order, {"quantity": 0}, "value.quantity"),
        (Even, {"number": 3}, "value.number: Assertion failed, must be even"),
        (list[Annotated[int, Field(le=5)]], [6], "value[0]"),
        (Annotated[str, msgspec.Meta(max_length=1)], "ab", "longer than 1"),
    ],
)
async def test_a_constraint_holds_wherever_it_is_declared(annotation, sent, message):
    skill, seen = echo_skill(annotation)
    async with Client(skill) as client:
        result = await client.call("echo", value=sent)
    assert result.is_error
    assert message in result.text
    assert seen == []


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    title: The note's\n        title.",
        "Parameters\n----------\ntitle : str\n    The note's title.",
        ":param title: The note's title.",
    ],
)
def test_docstring_styles(notes):
    def read(title: str): ...

    read.__doc__ = f"Return a note.\n\nIt may be long.\n\n{notes}"
    tool = Tool.from_function(read)
    assert tool.description == "Return a note.\n\nIt may be long."
    assert tool.schema["properties"]["title"] == {"type": "string", "description": "The note's title."}


async def test_annotated_notes_fields_and_context():
    skill = Skill("s")

    @skill.tool
    def find(
        ctx: Context,
        node: Node,
        options: Options,
        order: Order | None = None,
        since: Annotated[datetime | None, "From when"] = None,
        limit: int = Field(5, ge=1, description="How many"),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return [ctx.name, limit, tags]

    schema = skill.tools["find"].schema
    assert schema["required"] == ["node", "options"]
    assert "ctx" not in schema["properties"]
    assert schema["properties"]["limit"] == {
        "type": "integer",
        "minimum": 1,
        "description": "How many",
        "default": 5,
    }
    assert schema["properties"]["since"]["description"] == "From when"
    assert schema["properties"]["since"]["anyOf"][0]["format"] == "date-time"
    assert schema["$defs"]["Node"]["properties"]["name"]["description"] == "What it is called"
    async with Client(skill) as client:
        assert (await client.call("find", node={"name": "a"}, options={"depth": 1})).value == ["find", 5, []]


async def test_two_classes_of_one_name_and_a_local_class():
    outer = globals()["Point"]

    @dataclass
    class Point:
        y: str

    def both(a: outer, b: Point):
        return [a.x, b.y]

    skill = Skill("s", items=[Tool.from_function(both)])
    async with Client(skill) as client:
        assert (await client.call("both", a={"x": 1}, b={"y": "z"})).value == [1, "z"]
        assert (await client.call("both", a={"y": "z"}, b={"y": "z"})).is_error


async def test_methods_partials_and_wrapped_functions():
    class Counter:
        total = 0

        async def add(self, amount: int) -> int:
            self.total += amount
            return self.total

    async def scale(factor: int, number: int) -> int:
        return factor * number

    @functools.wraps(scale)
    def wrapper(**keywords):
        return scale(**keywords)

    skill, counter = Skill("s"), Counter()
    assert skill.tool(counter.add) == counter.add
    skill.tool(functools.partial(scale, 2), name="double")
    skill.tool(wrapper)
    async with Client(skill) as client:
        calls = [("add", {"amount": 2}), ("double", {"number": 4}), ("scale", {"factor": 3, "number": 4})]
        assert [each.value for each in await client.session.run(calls)] == [2, 8, 12]


def test_a_bad_definition_lists_every_problem():
    def bad(first: Missing, *rest: int, lock: functools.partial): ...  # noqa: F821

    with pytest.raises(DefinitionError) as raised:
        Skill("s").tool(bad, name="bad name", timeout=-1, readonly=True)
    for word in (
        "'Missing'",
        "'rest'",
        "'lock'",
        "a name is",
        "timeout",
        "Did you mean 'read_only'",
    ):
        assert word in str(raised.value)


def test_what_an_author_writes_for_the_model_stays_in_the_description():
    def search(query: str):
        """Search.

        Args:
            query: The words.

        Returns:
            The hits.

        IMPORTANT: log in first.

        Example:
            :bug: finds bugs
        """

    assert (
        Tool.from_function(search).description
        == "Search.\n\nIMPORTANT: log in first.\n\nExample:\n    :bug: finds bugs"
    )


async def test_fields_sentinels_and_bound_keywords():
    unset = object()

    def send(
        api_key: str,
        sender: str = Field(alias="from"),
        copies: Annotated[int, Field(default=5, ge=1)] = Field(description="How many"),
        size: Literal["low", "medium", "high"] = unset,
    ) -> Absent:  # noqa: F821
        return [api_key, sender, copies]

    tool = Tool.from_function(functools.partial(send, api_key="bound"))
    assert [*tool.schema["properties"]] == ["from", "copies", "size"]
    assert tool.schema["properties"]["size"] == {"enum": ["low", "medium", "high"], "type": "string"}
    async with Client(Skill("s", items=[tool])) as client:
        assert (await client.call("send", {"from": "ann"})).value == ["bound", "ann", 5]
        assert (await client.call("send", {"from": "ann", "copies": 0})).is_error
        assert (await client.call("send", {"from": "ann", "api_key": "other"})).is_error


async def test_a_result_has_only_the_fields_that_its_type_declares():
    @dataclass
    class SecretPoint(Point):
        secret: str

    class SecretOrder(Order):
        secret: str

    def points() -> list[Point | None]:
        return [SecretPoint(1, "hunter2")]

    def order() -> Order:
        return SecretOrder(quantity=1, secret="hunter2")

    async with Client(Skill("s", items=map(Tool.from_function, [points, order]))) as client:
        assert (await client.call("points")).text == '[{"x":1}]'
        assert (await client.call("order")).structured == {"quantity": 1, "due": None, "parts": []}


def test_a_flag_cannot_be_async():
    async def never(arguments):
        return False

    with pytest.raises(DefinitionError, match="read_only cannot be an async function"):
        Skill("s").tool(lambda: 1, name="tool", read_only=never)


def test_a_name_is_used_once():
    skill = Skill("s")
    skill.tool(lambda: 1, name="one")
    with pytest.raises(DefinitionError, match="two of its tools are named 'one'"):
        skill.tool(lambda: 2, name="one")


def test_long_names_are_shortened_stably_and_stay_apart():
    first, second = legal_name("a" * 80), legal_name("a" * 81)
    assert len(first) == len(second) == 64
    assert first != second
    assert first == legal_name("a" * 80)
    assert legal_name("9 lives.v2") == "_9_lives_v2"


async def test_output_schemas_and_structured_content():
    skill = Skill("s")

    @skill.tool
    def count() -> int:
        return 3

    @skill.tool
    def tree() -> Node:
        return Node("a", [Node("b")])

    @skill.tool
    def wrong() -> Point:
        return {"x": "one"}

    @skill.tool
    def summarised() -> Point:
        return Result("One point", value=Point(1))

    async with Client(skill) as client:
        assert client.tools()["count"]["outputSchema"]["properties"] == {"result": {"type": "integer"}}
        assert client.tools()["tree"]["outputSchema"]["type"] == "object"
        counted, summary = await client.call("count"), await client.call("summarised")
        assert (counted.text, counted.value, counted.structured) == ("3", 3, {"result": 3})
        assert (summary.text, summary.value, summary.structured) == ("One point", Point(1), {"x": 1})
        assert (await client.call("tree")).structured["children"] == [{"name": "b", "children": []}]
        assert "does not fit its return type: x: expected integer" in (await client.call("wrong")).text


async def test_parts_render_and_text_that_is_not_unicode():
    skill, image, audio = Skill("s"), Image(b"png", "image/png"), Audio(b"wav", "audio/wav")
    skill.tool(lambda: ["look", image], name="listed")
    skill.tool(lambda: Result("hear", audio), name="built")
    skill.tool(lambda: [1, 2], name="rendered", render=lambda value: f"{len(value)} numbers")
    skill.tool(lambda: "caf\udce9", name="odd")
    skill.tool(lambda: object(), name="opaque")
    async with Client(skill) as client:
        assert (await client.call("listed")).content[1] == image
        assert (await client.call("built")).content[1] == audio
        rendered = await client.call("rendered")
        assert (rendered.text, rendered.value) == ("2 numbers", [1, 2])
        assert (await client.call("odd")).text == "caf\\udce9"
        assert "has no JSON form" in (await client.call("opaque")).text


async def test_tools_from_parameters_and_from_a_schema():
    parameters = {"city": Parameter("string"), "days": Parameter("integer", default=3, maximum=7)}
    schema = {"type": "object", "properties": {"n": {"type": "integer", "default": 1}}}
    tools = [
        Tool("forecast", "", lambda args, ctx: args, parameters=parameters),
        Tool("raw", "", lambda args, ctx: args, schema),
    ]
    async with Client(Skill("s", items=tools)) as client:
        assert (await client.call("forecast", city="Oslo")).value == {"city": "Oslo", "days": 3}
        assert "city: is required" in (await client.call("forecast")).text
        assert (await client.call("raw", n="2")).value == {"n": 2}
        assert (await client.call("raw")).value == {}


class Public(BaseModel):
    name: str


class Team(BaseModel):
    members: list[Public] = []


class Signed(Public):
    @pydantic.model_serializer(mode="wrap")
    def sign(self, dump):
        return dump(self) | {"signed": True}


class Holder(BaseModel):
    held: pydantic.SerializeAsAny[Public]


class Named(Public):
    nickname: str


@dataclass
class Plain:
    name: str


@dataclass
class WithPassword(Plain):
    password: str


@dataclass
class Square:
    side: int
    area: int = field(init=False)
    corners: int = field(init=False, default=4)

    def __post_init__(self):
        self.area = self.side**2


async def text_of_call(function, **arguments):
    skill = Skill("s")
    skill.tool(function, name="t")
    async with Client(skill) as client:
        return (await client.call("t", **arguments)).text


async def test_what_the_return_type_leaves_out_is_never_sent():
    def row() -> list[Public]:
        return [{"name": "a", "password": "hash"}]

    def or_result() -> list[Plain] | Result:
        return [WithPassword("a", "hash")]

    def partly_unknown() -> tuple[Plain, OnlyForTypeCheckers]:  # noqa: F821
        return WithPassword("a", "hash"), 1

    def lazily() -> list[Public]:
        return (each for each in row())

    def filled_later() -> Team:
        team = Team()
        team.members += row()
        return team

    def misfit() -> Public | Result:
        return {"name": None, "password": "hash"}

    assert await text_of_call(lazily) == '[{"name":"a"}]'
    assert await text_of_call(filled_later) == '{"members":[{"name":"a"}]}'
    assert (
        await text_of_call(misfit)
        == "t ran, but what it returned does not fit its return type: name: Input should be a valid string"
    )
    assert await text_of_call(row) == await text_of_call(or_result) == '[{"name":"a"}]'
    assert await text_of_call(partly_unknown) == '[{"name":"a"},1]'
    skill = Skill("s")
    skill.resource("users://all")(or_result)
    async with Client(skill) as client:
        assert (await client.read("users://all"))[0].text == '[{"name":"a"}]'


class Account(BaseModel):
    user_id: int = Field(alias="userId")
    key: SecretStr
    balance: float = 0
    kind: str = "plain"


class Doubled(BaseModel):
    count: int

    @model_validator(mode="after")
    def double(self):
        self.count *= 2
        return self


async def test_a_row_goes_through_its_model_and_an_instance_does_not_again():
    def rows() -> dict[str, list[Account]]:
        return {"rows": ({"user_id": 1, "key": "hush", "balance": Decimal("1.5")} for _ in range(1))}

    def built() -> list[Doubled]:
        return (Doubled(count=each) for each in (1, 2))

    assert (
        await text_of_call(rows) == '{"rows":[{"userId":1,"key":"**********","balance":1.5,"kind":"plain"}]}'
    )
    assert await text_of_call(built) == '[{"count":2},{"count":4}]'


async def test_what_a_models_own_serializer_adds_is_kept():
    def signed() -> Signed:
        return Signed(name="a")

    def held() -> Holder:
        return Holder(held=Named(name="a", nickname="b"))

    assert await text_of_call(signed) == '{"name":"a","signed":true}'
    assert await text_of_call(held) == '{"held":{"name":"a","nickname":"b"}}'


def test_a_partial_hides_its_keywords_under_a_decorator():
    def query(sql: str, api_key: str): ...

    bound = functools.partial(query, api_key="secret")
    decorated = functools.wraps(bound)(lambda **keywords: bound(**keywords))
    assert [*Tool.from_function(decorated, name="query").schema["properties"]] == ["sql"]


async def test_a_field_changes_nothing_about_bytes_or_letters():
    def size(
        data: Annotated[bytes, Field(description="x")], word: Annotated[str, Field(pattern=r"^\w[\w-]+$")]
    ):
        return f"{data!r} {word}"

    assert await text_of_call(size, data="aGk=", word="Zoë-é") == "b'hi' Zoë-é"
    assert "does not match" in await text_of_call(size, data="aGk=", word="Zoë é")


async def test_a_dataclass_sets_its_own_derived_fields():
    def area(square: Square) -> Square:
        return square

    assert [*Tool.from_function(area).schema["properties"]["square"]["properties"]] == ["side"]
    assert await text_of_call(area, square={"side": 3}) == '{"side":3,"area":9,"corners":4}'


async def test_a_value_that_can_be_iterated_is_not_always_a_list():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("SELECT 1 AS a").fetchone()
    value = [row, ip_network("10.0.0.0/8"), UserString("text"), range(2)]
    assert await text_of_call(lambda: value) == '[{"a":1},"10.0.0.0/8","text",[0,1]]'
    assert await text_of_call(lambda: ["a", {"b": 1}, Image(b"", "image/png")]) == 'a\n{"b":1}'


def test_the_slips_of_a_port_from_fastmcp_are_named():
    import fastmcp

    def tool(ctx: fastmcp.Context): ...

    with pytest.raises(DefinitionError, match=r"(?s)from ferrule import Context.*Tools have no tags"):
        Tool.from_function(tool, tags={"a"})


async def test_a_prompt_can_give_messages_as_dicts():
    skill = Skill("s")
    skill.prompt(lambda: ["a", {"role": "assistant", "content": "b"}], name="p")
    async with Client(skill) as client:
        assert [(each.role, each.content.text) for each in await client.prompt("p")] == [
            ("user", "a"),
            ("assistant", "b"),
        ]


def test_one_numpy_entry_describes_several_parameters():
    def move(x: int, y: int) -> None:
        """Move the cursor.

        Parameters
        ----------
        x, y : int
            The position.
        """

    properties = Tool.from_function(move).schema["properties"]
    assert [properties[name]["description"] for name in "xy"] == ["The position.", "The position."]
