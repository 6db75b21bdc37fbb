import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.core.content import Text
from ferrule.mcp.protocol.messages import MAX_MESSAGE_BYTES, Lines, ProtocolError, decode, encode


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", '"', "a"])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    message = decode(json.dumps({"jsonrpc": "2.0", "id": 1, "result": {text: text}}).encode())
    assert message.result == {expected: expected}


def test_a_lone_surrogate_is_written_as_text():
    result = {"content": [Text("cut \ud83d")], "\udcff": float("nan")}
    written = json.loads(encode({"jsonrpc": "2.0", "id": 1, "result": result}))
    assert written["result"] == {"content": [{"type": "text", "text": "cut \\ud83d"}], "\\udcff": None}


@pytest.mark.parametrize("id_comes_first", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        b"NaN",
        b"1e999",
        b'"\xff"',
        b'"\\x"',
        b"[" * 50_000 + b"]" * 50_000,
        b'"%b"' % (b"x" * MAX_MESSAGE_BYTES),
    ],
    ids=["nan", "range", "bytes", "escape", "deep", "large"],
)
def test_a_request_that_cannot_be_read_is_refused_by_its_id(value, id_comes_first):
    body = b'"method":"tools/call","params":{"id":1,"x":%b}' % value
    head = b'"jsonrpc":"2.0","id":0'
    data = b"{%b,%b}\n" % ((head, body) if id_comes_first else (body, head))
    lines = Lines()
    [line] = [
        line for start in range(0, len(data), 2**20) for line in lines.feed(data[start : start + 2**20])
    ]
    with pytest.raises(ProtocolError) as caught:
        if isinstance(line, ProtocolError):
            raise line
        decode(line)
    assert caught.value.response()["id"] == 0
