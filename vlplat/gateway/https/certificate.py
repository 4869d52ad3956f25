"""The files of --tls-cert and --tls-key: checking them, and following their renewal."""

import asyncio
import logging
import os
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from vlplat.protocol import settings
from vlplat.protocol.errors import VlplatError

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0


@dataclass(frozen=True)
class _Loaded:
    context: ssl.SSLContext
    leaf: x509.Certificate
    contents: tuple[bytes, bytes]


class ServerCertificate:
    """With no `key`, the certificate's file holds that too."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        self._certificate = certificate.expanduser().absolute()  # links stay, since a renewal moves them
        self._key = (key or certificate).expanduser().absolute()
        self._loaded = self._load(self._read())

    @property
    def context(self) -> ssl.SSLContext:
        return self._loaded.context

    def host_for(self, address: str) -> str:
        """The address if the certificate lists it, or else a name that it does."""
        try:
            names = self._loaded.leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        except x509.ExtensionNotFound:
            return address
        listed = [name for name in names.get_values_for_type(x509.DNSName) if "*" not in name]
        listed += (str(own) for own in names.get_values_for_type(x509.IPAddress))
        return address if address in listed or not listed else listed[0]

    async def follow(self, port: int) -> None:
        """New connections get the new files. Files that cannot be used leave the old certificate in use."""
        complaint = ""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                if (contents := await asyncio.to_thread(self._read)) != self._loaded.contents:
                    self._loaded = await asyncio.to_thread(self._load, contents)
                    self.record(port)
                    logger.info("Took the new certificate, valid until %s", _expiry(self._loaded.leaf))
                complaint = ""
            except VlplatError as error:
                if complaint != error.message:
                    logger.warning("%s The earlier certificate stays in use.", error)
                complaint = error.message

    def record(self, port: int) -> None:
        """Tells this home's commands that the port has TLS, and what to trust there."""
        path = settings.certificate_record(port)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".new")
            draft.write_bytes(b"%d\n" % os.getpid() + self._loaded.leaf.public_bytes(Encoding.PEM))
            draft.replace(path)
        except OSError as error:
            logger.warning(
                "Cannot write %s (%s), so commands here need VLPLAT_CA_CERT.", path, error.strerror
            )

    def _read(self) -> tuple[bytes, bytes]:
        return _read(self._certificate, "--tls-cert"), _read(self._key, "--tls-key")

    def _load(self, contents: tuple[bytes, bytes]) -> _Loaded:
        try:
            leaf, *_ = x509.load_pem_x509_certificates(contents[0])
        except ValueError as error:
            if b"PRIVATE KEY-----" in contents[0]:
                raise VlplatError(
                    f"{self._certificate} holds a key and no certificate. Give it to --tls-key."
                ) from error
            raise VlplatError(
                f"{self._certificate} holds no certificate in PEM format. Give --tls-cert one, and convert a "
                "DER file with `openssl x509 -inform der -in FILE -out cert.pem`."
            ) from error
        if leaf.not_valid_after_utc < datetime.now(UTC):
            raise VlplatError(
                f"The certificate in {self._certificate} expired on {_expiry(leaf)}. Renew it, or check this "
                "machine's clock."
            )
        if b"PRIVATE KEY-----" not in contents[1]:
            raise VlplatError(
                f"{self._key} holds no private key in PEM format. Give --tls-key one, and convert a DER file "
                "with `openssl pkey -inform der -in FILE -out key.pem`."
            )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(self._certificate, self._key, password=self._refuse_password)
        except OSError as error:
            reason = getattr(error, "reason", None) or error.strerror
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise VlplatError(
                    f"{self._key} is not the key of the first certificate in {self._certificate}. Give the "
                    "pair that was made together, with the server's certificate before its CA's."
                ) from error
            raise VlplatError(
                f"OpenSSL cannot use {self._certificate} with {self._key} ({reason}). Make a new pair, with "
                "an elliptic-curve key or an RSA key of 2,048 bits or more."
            ) from error
        return _Loaded(context, leaf, contents)

    def _refuse_password(self) -> NoReturn:
        """OpenSSL would ask on the terminal, which a service does not have."""
        raise VlplatError(
            f"{self._key} is encrypted. Give --tls-key a copy without the password, which "
            "`openssl pkey -in FILE -out key.pem` makes."
        )


def forget_record(port: int) -> None:
    with suppress(OSError):  # there is none; and one that stays is ignored once its process has gone
        settings.certificate_record(port).unlink()


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise VlplatError(
            f"Cannot read {path} ({error.strerror}). Give {flag} a file that this user can read."
        ) from error


def _expiry(certificate: x509.Certificate) -> str:
    return f"{certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
