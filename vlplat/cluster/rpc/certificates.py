"""A cluster's certificates. Its token gives a CA's key, with which each process signs one for itself."""

import secrets
import ssl
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from vlplat.protocol.errors import VlplatError

# Machines' clocks may differ by any amount, and a certificate is no use once its process has ended.
_FROM, _UNTIL = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
_CA_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "vlplat cluster")])
_OWN_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "vlplat process")])


@dataclass(frozen=True)
class Contexts:
    server: ssl.SSLContext
    client: ssl.SSLContext


def derive_ca_key(token: str) -> bytes:
    """Slow on purpose: whoever connects sees a certificate, and can test guesses at the token against it."""
    kdf = Scrypt(salt=b"vlplat cluster CA", length=32, n=2**15, r=8, p=1)
    return kdf.derive(token.encode(errors="surrogateescape"))


def make_contexts(ca_key: bytes) -> Contexts:
    """Each trusts that CA alone, and shows a certificate for a new key."""
    signer, key = Ed25519PrivateKey.from_private_bytes(ca_key), Ed25519PrivateKey.generate()
    ca, own = (_certificate(each, signer).public_bytes(serialization.Encoding.PEM) for each in (signer, key))
    contexts = Contexts(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    contexts.server.num_tickets = 0
    for context in (contexts.server, contexts.client):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # the token makes a member, at whatever address
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=ca.decode())
    _load(contexts, own, key)
    return contexts


def _certificate(key: Ed25519PrivateKey, signer: Ed25519PrivateKey) -> x509.Certificate:
    is_ca = key is signer
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .issuer_name(_CA_NAME)
        .subject_name(_CA_NAME if is_ca else _OWN_NAME)
        .public_key(key.public_key())
        .serial_number(1 if is_ca else x509.random_serial_number())
        .not_valid_before(_FROM)
        .not_valid_after(_UNTIL)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
        .sign(signer, None)
    )


def _load(contexts: Contexts, certificate: bytes, key: Ed25519PrivateKey) -> None:
    """`ssl` reads a key only from a file, so it gets there encrypted, with a password that is not kept."""
    password = secrets.token_hex(32).encode()
    encrypted = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "process.pem")).write_bytes(certificate + encrypted)
            for context in (contexts.server, contexts.client):
                context.load_cert_chain(path, password=password)
    except OSError as error:
        raise VlplatError(
            f"Cannot write this process's certificate ({error}). Set TMPDIR to a writable folder."
        ) from error
