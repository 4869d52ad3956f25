"""TLS around uvicorn's HTTP.

uvicorn's own would keep one certificate for good, drop a plain request without a word, and at a stop wait
for every idle client to say goodbye.
"""

import asyncio
import json
from asyncio.sslproto import SSLProtocol
from typing import Any, cast
from weakref import WeakSet

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from vlplat.gateway.https.certificate import ServerCertificate
from vlplat.protocol.api.trust import HTTPS_REQUIRED

_HANDSHAKE_SECONDS = 20
_MESSAGE = "This port speaks HTTPS. Write https:// in the server's address."
_ERROR = {"message": _MESSAGE, "type": "invalid_request_error", "param": None, "code": HTTPS_REQUIRED}
_BODY = json.dumps({"error": _ERROR}).encode()
_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class HttpsConnections:
    def __init__(self, certificate: ServerCertificate) -> None:
        self._certificate, self._open = certificate, WeakSet[_HttpsConnection]()

    def accept(self, **options: Any) -> asyncio.BaseProtocol:
        """Stands in for uvicorn's protocol class."""
        self._open.add(connection := _HttpsConnection(self._certificate, AutoHTTPProtocol(**options)))
        return connection

    def close_finished(self) -> None:
        for connection in list(self._open):
            connection.close_if_finished()


class _HttpsConnection(SSLProtocol):
    def __init__(self, certificate: ServerCertificate, http: Any) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            loop, http, certificate.context, cast(Any, None), True, ssl_handshake_timeout=_HANDSHAKE_SECONDS
        )
        self._http = http
        self._socket: asyncio.Transport | None = None
        self._is_plain: bool | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def buffer_updated(self, nbytes: int) -> None:
        """The rest of a plain request is read and dropped, or its sender might never read the refusal."""
        if self._is_plain is None:
            self._is_plain = bytes(memoryview(self.get_buffer(nbytes))[:1]).isalpha()  # as a method begins
            if self._is_plain and self._socket:
                self._socket.write(_REFUSAL)
                self._socket.write_eof()
        if not self._is_plain:
            super().buffer_updated(nbytes)

    def close_if_finished(self) -> None:
        is_in_use = self._http.transport and not self._http.transport.is_closing()
        if self._socket and not is_in_use and not self._socket.get_write_buffer_size():
            self._socket.close()
