"""Masking a source's credentials in its results, without garbling them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.core.masking import Credentials, mask_arguments, may_hold_credential

KEY = "k3y/with+signs-0123456789"


@pytest.mark.parametrize(
    ("setting", "sent", "shown"),
    [
        (("DATABASE", "postgres://app:pw@db/x"), "at postgres://app:pw@db/x", "at postgres://app:***@db/x"),
        (("", f"https://api.test/mcp?api_key={KEY[-16:]}"), KEY[-16:], "***"),
        (("GITHUB_PAT", KEY), "?t=k3y%2Fwith%2Bsigns-0123456789", "?t=***"),
        (("Authorization", f"Bearer {KEY}"), f"Bearer {KEY}", "Bearer ***"),
        (("Authorization", f"SSWS {KEY}"), KEY, "***"),
        (("PASSPHRASE", "correct horse battery"), "correct horse battery!", "***!"),
        (("DB_PASSWORD", "hunter22"), "mysql -phunter22, as hunter22.", "mysql -p***, as ***."),
        (("DB_PASSWORD", "postgres"), "user=postgres password=postgres", "user=postgres password=***"),
        (("DB_PASSWORD", "sunshine"), "The password is sunshine.", "The password is ***."),
        (("DB_PASSWORD", "sunshine"), '{\\"db_pass\\": \\"sunshine\\"}', '{\\"db_pass\\": \\"***\\"}'),
        (("DB_PASSWORD", "4711"), {"pwd": "4711", "order": "4711"}, {"pwd": "***", "order": "4711"}),
    ],
)
def test_a_credential_is_masked(setting, sent, shown):
    assert Credentials([setting]).mask(sent) == shown


@pytest.mark.parametrize(
    ("setting", "sent"),
    [
        (("SEARCH_PATH", KEY), KEY),
        (("DB_PASSWORD", "postgres"), {"databases": ["postgres"], "url": "postgres://db/postgres"}),
        (("DB_PASSWORD", "password"), 'password authentication failed: {"password": null}'),
        (("DB_PASSWORD", "app_user"), "SELECT * FROM app_user"),
        (("DB_PASSWORD", "abc123"), "commit abc123def"),
        (("PRIVATE_KEY", "-----BEGIN PRIVATE KEY-----\nMII\n-----END PRIVATE KEY-----"), "PUBLIC KEY-----"),
        (("USE_TOKEN", "true"), '{"has_token": true}'),
    ],
)
def test_ordinary_text_is_not_garbled(setting, sent):
    assert Credentials([setting]).mask(sent) == sent


def test_bytes_that_are_not_text_are_kept():
    assert Credentials((), ["hunter22"]).mask_bytes(b"\xff\x00hunter22\xfe") == b"\xff\x00***\xfe"


@given(st.text('abXY01 /&"é', min_size=4).filter(lambda password: password == password.strip()))
def test_any_password_is_masked_where_it_is_labelled(password):
    credentials = Credentials([("DB_PASSWORD", password)])
    assert credentials.mask({"password": password}) == {"password": "***"}
    assert credentials.mask(json.dumps({"password": password})) == '{"password": "***"}'


def test_arguments_lose_their_secret_fields_and_long_text():
    arguments = {"token": 1, "pin": 2, "issueKey": "AB-1", "text": "x" * 20}
    masked = {"token": "***", "pin": "***", "issueKey": "AB-1", "text": "xxxxxxxxxx… (20 characters)"}
    assert mask_arguments(arguments, 10, {"pin"}) == masked


def test_a_token_is_known_by_its_shape():
    assert may_hold_credential("ghp_abcdefghij") and may_hold_credential("https://ann:pw@host")
    assert not may_hold_credential("@modelcontextprotocol/server-filesystem")
