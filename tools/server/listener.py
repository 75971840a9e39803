"""Running the application under uvicorn: the socket, and an orderly shutdown."""

import asyncio
import ipaddress
import signal
import socket
from typing import NamedTuple, Self

import uvicorn
from starlette.applications import Starlette

from ...runtime import HdccError

GRACE_SECONDS = 5.0
"""Replies get so long to finish at a shutdown. Docker kills a process after 10 s."""
FLUSH_SECONDS = 2
"""Then their clients get so long to take the error that ends them."""


class Address(NamedTuple):
    family: socket.AddressFamily
    ip: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise HdccError(f"cannot find the address of {host!r}: {error}") from None
        family, *_, address = min(found)  # IPv4 sorts first
        return cls(family, str(address[0]), port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def listen(self) -> socket.socket:
        listening = socket.create_server((self.ip, self.port), family=self.family)
        # Connections inherit this. Without it, a small write can wait 40 ms for an acknowledgement.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listening


def url_of(listening: socket.socket) -> str:
    ip, port = listening.getsockname()[:2]
    if ipaddress.ip_address(ip).is_unspecified:
        ip = "localhost"
    return f"http://[{ip}]:{port}" if ":" in ip else f"http://{ip}:{port}"


class Server(uvicorn.Server):
    def __init__(self, app: Starlette) -> None:
        # An access log would hold query strings, which are the client's text.
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)
        self._worker = app.state.service.worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Take no new connection, and give running replies some time. A second Ctrl-C cuts it."""
        for server in self.servers:
            server.close()
        self._worker.closing = True
        clock = asyncio.get_running_loop().time
        deadline = clock() + GRACE_SECONDS
        while self.server_state.tasks and clock() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        await self._worker.close()
        self.force_exit = False
        await super().shutdown(sockets)

    def run_until_signalled(self, listening: socket.socket) -> None:
        # After its shutdown, uvicorn raises the signal again, which would end in a traceback.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        self.run([listening])
