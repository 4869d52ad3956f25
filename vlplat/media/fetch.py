"""The bytes behind an `image_url`: inline base64, or a guarded HTTP download."""

import asyncio
import base64
import binascii
import ipaddress
import re
import socket
from urllib.parse import unquote

import httpx

from vlplat.protocol.errors import VlplatError

MAX_BYTES = 64 * 2**20
MAX_REDIRECTS = 5
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _UnusableError(Exception):
    """The message completes the sentence "The image …"."""


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):  # an IPv4 address in disguise is judged as itself
        ip = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast


class Fetcher:
    def __init__(self, allow_private: bool = False, deadline: float = 30.0) -> None:
        self._allow_private = allow_private
        self._deadline = deadline
        self._tls = httpx.create_ssl_context()

    async def fetch(self, url: str, param: str) -> bytes:
        try:
            if re.match(r"https?://", url, re.IGNORECASE):
                async with asyncio.timeout(self._deadline):
                    return await self._download(httpx.URL(url))
            return await asyncio.to_thread(_read_inline, url)
        except _UnusableError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"did not download within {self._deadline:g} s. Send it as a data URL."
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError, OverflowError) as error:
            problem = f"could not be fetched ({type(error).__name__}: {error}). Check its URL."
        raise VlplatError(f"The image at {param} {problem}", 400, "invalid_image", param)

    async def _download(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            headers = {"Host": url.netloc.decode(), "Accept-Encoding": "identity", "User-Agent": "vlplat"}
            # Connecting to the address that was checked leaves no room for a second DNS answer.
            pinned = url.copy_with(host=await self._checked_address(url))
            extensions = {"sni_hostname": url.raw_host.decode()}
            async with (
                httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as http,
                http.stream("GET", pinned, headers=headers, extensions=extensions) as response,
            ):
                if not response.has_redirect_location:
                    return await _read_capped(response)
                url = url.join(response.headers["location"])
        raise _UnusableError(f"was redirected more than {MAX_REDIRECTS} times. Send its final URL.")

    async def _checked_address(self, url: httpx.URL) -> str:
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise _UnusableError("does not lead to a valid http or https address. Check its URL.")
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in sorted(found, key=lambda e: e[0] != socket.AF_INET)]
        if not self._allow_private and not all(map(is_public, addresses)):
            raise _UnusableError(
                f"is on a private address ({url.host}). Send it as a data URL, "
                "or start the server with --allow-private-urls."
            )
        return addresses[0]


async def _read_capped(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise _UnusableError(
            f"could not be fetched: its host answered {response.status_code}. Check its URL."
        )
    data = bytearray()
    async for chunk in response.aiter_raw():  # raw, so that a compressed reply cannot swell past the cap
        data += chunk
        if len(data) > MAX_BYTES:
            raise _UnusableError(f"is over {MAX_BYTES // 2**20} MiB. Send a smaller one.")
    return bytes(data)


def _read_inline(url: str) -> bytes:
    labelled = url[:5].lower() == "data:"
    text = unquote(url.partition(",")[2] if labelled else url).translate(_URL_SAFE)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        if labelled:
            raise _UnusableError("is not valid base64. Send data:image/png;base64,<the file>.") from None
        raise _UnusableError(
            "is neither an http(s) URL nor base64. The server reads no paths: send the file as a data URL."
        ) from None
