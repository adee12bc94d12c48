"""Checks on the sockets that a command opens."""

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1"}


def is_loopback_only(shell):
    """Return whether the processes of `shell` listen on at least one socket, and only on loopback addresses."""
    addresses = {address.ip.removeprefix("::ffff:") for address in shell.list_listening_addresses()}
    return bool(addresses) and addresses <= LOOPBACK_ADDRESSES
