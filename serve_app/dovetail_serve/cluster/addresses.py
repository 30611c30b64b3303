"""Telling an address that only this machine can reach from one that others can."""

import ipaddress
import socket


def is_loopback_name(name: str) -> bool:
    """Tell whether a name means this machine whatever any DNS server says."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return f".{name}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listens_on_loopback(host: str) -> bool:
    """Tell whether a socket that is bound to `host` can be reached only from this machine."""
    try:
        found = socket.getaddrinfo(host, None)
    except socket.gaierror:
        return False
    return all(is_loopback_name(str(address[0])) for *_, address in found)


def authority(host: str, port: int) -> str:
    """Write a host and a port as a URL has them."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
