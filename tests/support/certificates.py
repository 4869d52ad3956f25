"""A private CA, and servers' certificates from it."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def _certificate(name, key, issuer, signer, days, extension):
    subject, issuer = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in (name, issuer))
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(9),
        now + timedelta(days),
    )
    return builder.add_extension(extension, False).sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


class PrivateCa:
    """As bare as people make them, so that Python 3.13's strict checks would refuse it."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file, self._key = folder, folder / "ca.pem", ec.generate_private_key(ec.SECP256R1())
        self.file.write_bytes(
            _certificate("CA", self._key, "CA", self._key, 9, x509.BasicConstraints(True, 0))
        )

    def issue(self, stem="server", host="127.0.0.1", days=9, key=None):
        """Gives the certificate's file and the key's."""

        key = key or ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
        files = self.folder / f"{stem}.crt", self.folder / f"{stem}.key"
        files[0].write_bytes(
            _certificate(stem, key, "CA", self._key, days, x509.SubjectAlternativeName([name]))
        )
        files[1].write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return files

    def context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.file)
        return context

    def secure(self, site):
        """Turns the site's own client to HTTPS, and gives the flags that its server needs."""

        site.url = site.url.replace("http://", "https://")
        site.http.close()
        options = {"headers": site.http.headers, "timeout": 300, "trust_env": False}
        site.http = httpx.Client(base_url=site.url, verify=self.context(), **options)
        certificate, key = self.issue()
        return "--tls-cert", str(certificate), "--tls-key", str(key)
