"""Tell the internet's addresses from those of this machine and its private networks."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Cloud hosts serve their machines' settings from these, which `ipaddress` may call global.
_PLATFORM = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))


def is_public(text: str) -> bool:
    """Return whether an IP address is on the public internet."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        embedded = address.ipv4_mapped or address.sixtofour
        if embedded:
            return is_public(str(embedded))
        return address in _GLOBAL_UNICAST and address.is_global and not address.teredo
    is_platform = any(address in network for network in _PLATFORM)
    return address.is_global and not address.is_multicast and not is_platform
