"""The sandbox's certificate authority. Other users share loopback, so every port that gives control asks for a key."""

import datetime
import ipaddress
import json
import ssl
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from rota_cli.sandbox.folder import Folder

_SUBJECTS = {
    "ca": "CN=rota-sandbox",
    "server": "CN=localhost",
    "admin": "CN=admin,O=system:masters",
    "kube-controller-manager": "CN=system:kube-controller-manager",
    "default-scheduler": "CN=system:kube-scheduler",
    "service-accounts": "CN=service-accounts",
}
LIFETIME = datetime.timedelta(days=365)


@dataclass(frozen=True)
class Credentials:
    folder: Folder

    def certificate(self, name: str) -> Path:
        return self.folder.state / f"{name}.crt"

    def key(self, name: str) -> Path:
        return self.folder.state / f"{name}.key"

    def issue(self) -> None:
        keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in _SUBJECTS}
        pem = serialization.Encoding.PEM
        for name, key in keys.items():
            self.certificate(name).write_bytes(_sign(name, key, keys["ca"]).public_bytes(pem))
            if name != "ca":  # Nothing is signed later, so the authority's key is never stored.
                form = serialization.PrivateFormat.TraditionalOpenSSL
                self.key(name).write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))

    def tls(self, name: str, purpose: ssl.Purpose = ssl.Purpose.SERVER_AUTH) -> ssl.SSLContext:
        """For either end of a connection on which both show a certificate of this sandbox."""
        context = ssl.create_default_context(purpose, cafile=self.certificate("ca"))
        context.load_cert_chain(self.certificate(name), self.key(name))
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def user(self, name: str) -> dict[str, str]:
        return {"client-certificate-data": _base64(self.certificate(name)), "client-key-data": _base64(self.key(name))}

    def write_kubeconfig(self, path: Path, user: dict[str, str], namespace: str = "default") -> Path:
        name = "rota-sandbox"
        cluster = {"server": f"https://127.0.0.1:{self.folder.config().api_port}"}
        if "token" in user:  # Python's client would copy embedded data to a file that outlasts a killed process.
            cluster["certificate-authority"] = str(self.certificate("ca"))
        else:
            cluster["certificate-authority-data"] = _base64(self.certificate("ca"))
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
            "current-context": name,
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(kubeconfig, indent=2))
        return path


def _base64(path: Path) -> str:
    return b64encode(path.read_bytes()).decode()


def _sign(name: str, key: ec.EllipticCurvePrivateKey, authority: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    now = datetime.datetime.now(datetime.UTC)
    is_authority = key is authority
    builder = (
        x509.CertificateBuilder()
        .issuer_name(x509.Name.from_rfc4514_string(_SUBJECTS["ca"]))
        .subject_name(x509.Name.from_rfc4514_string(_SUBJECTS[name]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        # Python 3.13 verifies strictly, and so wants the next three.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), critical=False)
        .add_extension(
            x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False), critical=True
        )
    )
    if not is_authority:
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if name == "server":
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            addresses = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
            builder = builder.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    return builder.sign(authority, hashes.SHA256())
