"""Which network interface a rank is reached by."""

import os

import psutil
import ray


def listen_where_ray_does() -> None:
    """Has Gloo use the interface that holds this node's address in Ray, unless the user has named one.

    Gloo would take the address of the host's name, which on Debian and Ubuntu is a loopback address.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == node_address for own in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
