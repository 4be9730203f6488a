"""On PYTHONPATH, this records every Python process, and stops and records any attempt to leave loopback."""

import os
import sys


def note(line):
    descriptor = os.open(os.environ["GUARD_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def guard(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", os.uname().nodename):
        note(f"outside {event} {host} from {sys.argv}")
        raise OSError(f"{host} is not loopback")


note(f"process {' '.join(sys.orig_argv[1:4])}")
sys.addaudithook(guard)
