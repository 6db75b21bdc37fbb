"""The address rules, as pure functions. Nothing here is sent."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import Policy, Refused, ToolError
from ferrule.builtin.web.addresses import is_public, parse, require_public, subject

INNER = """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
224.0.0.1 255.255.255.255 168.63.129.16 192.0.0.192
:: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ::10.0.0.1"""


@pytest.mark.parametrize("address", INNER.split())
def test_inner_addresses(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "172.32.0.1", "2606:4700::1111", "64:ff9b::5db8:d822"])
def test_public_addresses(address):
    assert is_public(address)


@given(st.ip_addresses(v=4))
def test_wrapping_an_address_in_ipv6_changes_nothing(address):
    digits = address.packed.hex(":", 2)
    wrapped = [f"::ffff:{address}", f"64:ff9b::{address}", f"2002:{digits}::1"]
    assert {*map(is_public, wrapped)} == {is_public(str(address))}


@pytest.mark.parametrize(
    "policy",
    [
        Policy("bypass"),
        *(Policy(allow=f"web_fetch{hosts}") for hosts in ("", "(*)", "(*.test)", "(other.test)")),
    ],
)
def test_only_a_rule_that_names_the_host_opens_an_inner_address(policy):
    url, found = parse("http://Wiki.Test.:8080/"), ["93.184.216.34", "10.0.0.1"]
    require_public(url, found[:1], policy.rules)
    require_public(url, found, Policy(allow="web_fetch(wiki.test)").rules)
    with pytest.raises(Refused, match=r"--allow 'web_fetch\(wiki.test\)'"):
        require_public(url, found, policy.rules)


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("a.test/x", "a.test"),
        ("a.test/?next=http://b.test", "a.test"),
        (" HTTP://A.test./ ", "a.test"),
        ("http://[::1]:80/", "::1"),
        ("http://b.test#@a.test", "b.test"),
        ("http://bücher.test", "xn--bcher-kva.test"),
    ],
)
def test_the_subject_is_the_host(url, host):
    assert subject(parse(url)).text == host


@pytest.mark.parametrize(
    "url",
    ["", "file:///etc/hosts", "ftp://a.test", "http://", "http://a.test@b.test", "http://a.test\\@b.test",
     "http://a.test:99999", "http://a%2etest", "http://a.test/\r\nb", "http://[x]", "http://b.test\\.a.test"],
)  # fmt: skip
def test_urls_that_are_not_fetched(url):
    with pytest.raises(ToolError):
        parse(url)
