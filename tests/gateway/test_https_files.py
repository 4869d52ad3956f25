"""The files of --tls-cert, --tls-key and --ca-cert, as people have them."""

import re
import shlex
import shutil
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.certificates import PrivateCa
from vlplat import Client
from vlplat.gateway.https.certificate import ServerCertificate
from vlplat.protocol.errors import VlplatError


@pytest.fixture
def ca(tmp_path):
    return PrivateCa(tmp_path)


def refusal(*files):
    with pytest.raises(VlplatError) as caught:
        ServerCertificate(*files)
    return caught.value.message


def follow(message, file, *more):
    """Runs the command that a message advises, and gives the file that it makes."""

    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    words = [str(file) if word == "FILE" else word for word in shlex.split(re.search("`(.*)`", message)[1])]
    subprocess.run([*words, *more], cwd=file.parent, check=True)
    return file.parent / words[-1]


def rewrite_key(path, encoding, encryption):
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    path.write_bytes(key.private_bytes(encoding, PrivateFormat.PKCS8, encryption))


def to_der(path):
    path.write_bytes(x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(Encoding.DER))


def test_wrong_files_are_refused_by_their_fault(ca):
    certificate, key = ca.issue()
    assert "No such file or directory). Give --tls-cert" in refusal(ca.folder / "none", key)
    assert "Is a directory). Give --tls-key" in refusal(certificate, ca.folder)
    assert "holds no private key in PEM format. Give --tls-key" in refusal(certificate, None)
    assert "holds a key and no certificate" in refusal(key, certificate)
    assert "expired on 20" in refusal(*ca.issue("old", days=-1))
    assert "bits or more" in refusal(*ca.issue("weak", key=rsa.generate_private_key(65537, 1024)))
    (backwards := ca.folder / "chain.pem").write_bytes(ca.file.read_bytes() + certificate.read_bytes())
    other_kind = ca.issue("other-kind", key=ed25519.Ed25519PrivateKey.generate())[1]
    for pair in ((certificate, ca.issue("other")[1]), (certificate, other_kind), (backwards, key)):
        assert "is not the key of the first certificate" in refusal(*pair)


def test_advice_on_der_and_encrypted_files_gives_ones_that_load(ca):
    certificate, key = ca.issue()
    to_der(certificate)
    rewrite_key(key, Encoding.DER, NoEncryption())
    certificate = follow(refusal(certificate, key), certificate)
    shutil.copy(follow(refusal(certificate, key), key), key)
    rewrite_key(key, Encoding.PEM, serialization.BestAvailableEncryption(b"secret"))
    assert "is encrypted" in (message := refusal(certificate, key))
    assert ServerCertificate(certificate, follow(message, key, "-passin", "pass:secret")).context


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: "Bag Attributes\n  friendlyName: café\n".encode() + data.rstrip(),
    ],
)
def test_files_from_windows_or_with_notes_load_and_one_file_may_hold_both(ca, save):
    certificate, key = ca.issue(host="gpu.example.com")
    (both := ca.folder / "both.pem").write_bytes(key.read_bytes() + certificate.read_bytes())
    for path in (certificate, key, both, ca.file):
        path.write_bytes(save(path.read_bytes()))
    for files in ((certificate, key), (both, None)):
        assert ServerCertificate(*files).host_for("127.0.0.1") == "gpu.example.com"
    Client("https://127.0.0.1:1", ca_cert=ca.file).close()


def test_ca_file_that_is_missing_or_der_is_refused(ca):
    with pytest.raises(VlplatError, match="Cannot read the CA's certificate"):
        Client("https://127.0.0.1:1", ca_cert=ca.folder / "none")
    to_der(der := ca.file.rename(ca.folder / "ca.cer"))
    with pytest.raises(VlplatError, match="no certificate in PEM format") as caught:
        Client("https://127.0.0.1:1", ca_cert=der)
    Client("https://127.0.0.1:1", ca_cert=follow(caught.value.message, der)).close()
