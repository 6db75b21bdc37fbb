"""Inputs that once took exponential time or held up the loop. A test that does so again times out."""

import os
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pydantic
import pytest

from ferrule import Policy, Runtime, Skill, ToolError
from ferrule.core.schema.validation import Validator
from ferrule.testing import Client

OPERATORS = ["and", "or", "not", "eq", "lt", "gt"]


def filter_schema(keyword):
    node = {"$ref": "#/$defs/Node"}
    branches = [
        {
            "type": "object",
            "properties": {"left": node, "right": node, "op": {"const": operator}},
            "required": ["op", "left"],
        }
        for operator in OPERATORS
    ]
    return node | {"$defs": {"Node": {keyword: [*branches, {"type": "integer"}]}}}


def tree(depth, leaf):
    return {"left": tree(depth - 1, leaf), "right": 1, "op": "gt"} if depth else leaf


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_a_deep_leaf_of_a_recursive_union_is_repaired_or_named(keyword):
    validator = Validator(filter_schema(keyword))
    assert validator.accept(tree(60, "5")) == tree(60, 5)
    with pytest.raises(ToolError, match=r"(left\.){59}left: expected object or integer, got true"):
        validator.accept(tree(60, True))


def test_many_faults_cost_only_the_first_few():
    with pytest.raises(ToolError) as raised:
        Validator({"items": {"type": "integer"}}).accept(["x"] * 5_000_000)
    assert len(str(raised.value).splitlines()) == 10


@pytest.mark.parametrize(
    ("schema", "sent", "message"),
    [
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1}, "b: is required."),
        ({"propertyNames": {"maxLength": 2}}, {"long": 1}, "long: the value is longer than 2"),
        ({"patternProperties": {"^n": {"type": "integer"}}}, {"n1": "x"}, "n1: expected integer"),
        ({"prefixItems": [{"type": "string"}], "items": False}, ["a", 1], "[1]: no value is allowed"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 5}]}, 3, "more than one"),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"b": 1}, "b: unknown key."),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, {"a": 1}, "b: is required."),
        ({"not": {"$ref": "#/$defs/A"}, "$defs": {"A": {"const": 1}}}, 1, "is not allowed"),
    ],
)
def test_each_keyword_is_explained(schema, sent, message):
    with pytest.raises(ToolError) as raised:
        Validator(schema).accept(sent)
    assert message in str(raised.value)


@dataclass
class And:
    args: "list[And | Or | date | str]"
    op: Literal["and"]


@dataclass
class Or:
    args: "list[And | Or | date | str]"
    op: Literal["or"]


class Sum(pydantic.BaseModel):
    args: "list[Sum | Product | int]"
    op: Literal["and"]


class Product(pydantic.BaseModel):
    args: "list[Sum | Product | int]"
    op: Literal["or"]


Sum.model_rebuild()


@pytest.mark.parametrize(("union", "leaf", "name"), [(And | Or, "x", "Or"), (Sum | Product, 7, "Product")])
async def test_a_recursive_union_converts_at_any_depth(union, leaf, name):
    skill = Skill("s")

    @skill.tool
    async def innermost(query: union) -> list[str]:
        while hasattr(query.args[0], "args"):
            query = query.args[0]
        return [type(query).__name__, repr(query.args[0])]

    query = leaf
    for _ in range(50):
        query = {"args": [query], "op": "or"}
    async with Client(skill) as client:
        assert (await client.call("innermost", query=query)).value == [name, repr(leaf)]


async def test_a_large_call_is_checked_and_converted_off_the_loop():
    skill, threads = Skill("s"), {}

    def note(step, value):
        threads[step] = threading.current_thread()
        return value

    Words = Annotated[list[str], pydantic.AfterValidator(lambda words: note("conversion", words))]

    @skill.tool(subject=lambda arguments, ctx: note("rules", arguments["words"][0]))
    async def count(words: Words) -> int:
        return note("handler", len(words))

    async with Client(skill, policy=Policy(deny=["count(secret)"])) as client:
        for size, on_loop in [(10, ["rules", "conversion", "handler"]), (5000, ["handler"])]:
            assert (await client.call("count", words=["word"] * size)).value == size
            assert [
                step for step, thread in threads.items() if thread is threading.current_thread()
            ] == on_loop


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_make_a_blocking_call():
    skill = Skill("s")
    skill.tool(lambda: "ran", name="blocking", timeout=5)

    def call():
        with Runtime(skill) as runtime:
            return runtime.session().call_sync("blocking").text

    assert call() == "ran"
    child = os.fork()
    if not child:
        os._exit(call() != "ran")
    assert os.waitpid(child, 0)[1] == 0
