"""Client addresses, and the ranges that a config names or trusts."""

from collections.abc import Mapping
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from sglscope.collectors.errors import InputError


class AddressBook:
    def __init__(self, names: Mapping[str, str]) -> None:
        entries = [(_network(text), name) for text, name in names.items()]
        self._entries = sorted(entries, key=lambda entry: -entry[0].prefixlen)

    def name_of(self, text: str) -> str | None:
        """The name of the narrowest range that holds the address."""
        try:
            address = ip_address(text)
        except ValueError:
            return None
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return next((name for network, name in self._entries if address in network), None)


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        raise InputError(f"{text!r} is neither an address nor a range such as 10.0.0.0/8.") from None
