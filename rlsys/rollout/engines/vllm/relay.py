"""Handing weights to shards in other processes, one bucket at a time, in shared memory that has no name."""

import os
import socket
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Thread

from safetensors.torch import load_file, save
from torch import Tensor

from rlsys.rollout.engines.vllm.scratch import scratch_folder


@dataclass(frozen=True)
class Relayed:
    """The weights as a shard iterates over them. vLLM reloads in one call, which an iterator must feed from within."""

    address: str

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.address)
            while descriptors := socket.recv_fds(connection, 1, 1)[1]:
                tensors = load_file(f"/proc/self/fd/{descriptors[0]}")  # mapped, so a shard reads only its own rows
                os.close(descriptors[0])
                connection.sendall(b".")
                yield from tensors.items()


@contextmanager
def relay(buckets: Iterable[dict[str, Tensor]], shards: int) -> Iterator[Relayed]:
    """Serves `buckets` from a thread, and yields the `Relayed` over which each of the `shards` must iterate."""
    address = scratch_folder() / uuid.uuid4().hex[:8]  # where only this user can connect
    outcome = Future[None]()
    with socket.create_server(str(address), family=socket.AF_UNIX, backlog=shards) as listener:
        # A daemon, since a shard that fails may never connect.
        Thread(target=_serve, args=(listener, buckets, shards, outcome), daemon=True).start()
        try:
            yield Relayed(str(address))
        finally:
            address.unlink()
            if outcome.done():
                outcome.result()  # a fault on this side is the cause of any on theirs


def _serve(listener: socket.socket, buckets: Iterable[dict[str, Tensor]], shards: int, outcome: Future[None]) -> None:
    """Sends every shard the memory of each bucket, which is freed once they have all let go of it."""
    with ExitStack() as stack:
        try:
            connections = [stack.enter_context(listener.accept()[0]) for _ in range(shards)]
            for tensors in buckets:
                with os.fdopen(os.memfd_create("weights"), "wb") as memory:
                    # Cloned, since safetensors refuses tied weights.
                    memory.write(save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}))
                    memory.flush()
                    for connection in connections:
                        socket.send_fds(connection, [b"."], [memory.fileno()])
                if not all(connection.recv(1) for connection in connections):
                    return  # a shard has failed, and its own error says why
        except ConnectionError:
            return  # likewise
        except Exception as error:
            outcome.set_exception(error)
