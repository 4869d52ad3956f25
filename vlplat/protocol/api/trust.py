"""Which certificates a client of the API trusts, and what to tell its user when TLS fails."""

import os
import ssl
from pathlib import Path
from urllib.parse import SplitResult

import httpx

from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

HTTPS_REQUIRED, TLS_FAILED = "https_required", "tls_failed"  # the codes of errors

# OpenSSL's numbers, which `ssl` does not name.
_NO_CHECK_TIME = 0x200000
_NOT_YET_VALID, _EXPIRED, _WRONG_NAMES = 9, 10, (62, 64)


def own_endpoint() -> SplitResult:
    """VLPLAT_ENDPOINT, with https where it names this home's server and that has TLS."""
    url = settings.parse_endpoint(settings.endpoint())
    return url._replace(scheme="https") if url.port and not url.path and _local_certificate(url) else url


def client_context(url: SplitResult, ca_cert: str | os.PathLike[str] | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # which trusts nobody yet
    if url.scheme != "https":
        return context
    if not ca_cert and (certificate := _local_certificate(url)):
        # Exactly this one, whatever its names and dates: an owner must be able to stop the server.
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
        context.load_verify_locations(cadata=certificate)
        return context
    context = httpx.create_ssl_context()
    if path := ca_cert or settings.ca_cert():
        _add_ca(context, Path(path).expanduser())
    return context


def explain_tls_failure(url: str, error: BaseException | None) -> str | None:
    """None where TLS is not the cause."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _WRONG_NAMES:
            return (
                f"The certificate at {url} is for another host. Use a name that it lists, or give the "
                "server one that lists this."
            )
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            return (
                f"The certificate at {url} is not valid today ({error.verify_message}). Renew it, or check "
                "this machine's clock."
            )
        return (
            f"The certificate at {url} is not trusted ({error.verify_message}). Set VLPLAT_CA_CERT to the "
            "certificate of the CA that signed it."
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return f"{url} does not speak TLS. Write http:// in its address, or start it with --tls-cert."
    return None


def _add_ca(context: ssl.SSLContext, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError as error:
        raise VlplatError(
            f"{path} holds no certificate in PEM format. Give the CA's certificate, and convert a DER file "
            "with `openssl x509 -inform der -in FILE -out ca.pem`."
        ) from error
    except OSError as error:
        raise VlplatError(
            f"Cannot read the CA's certificate {path} ({error.strerror}). Check VLPLAT_CA_CERT or --ca-cert."
        ) from error
    # As before Python 3.13, which refuses the CAs that `openssl req -x509` makes. And any link may be named.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN


def _local_certificate(url: SplitResult) -> str | None:
    """What a running server of this home shows at that port. Its record begins with its process's id."""
    if not settings.is_loopback(url.hostname or ""):
        return None
    path = settings.certificate_record(url.port or 443)
    try:
        pid, _, certificate = path.read_text().partition("\n")
    except OSError:  # there is none, or the home is someone else's
        return None
    import psutil

    return certificate if pid.isdecimal() and psutil.pid_exists(int(pid)) else None
