"""Certificates for 127.0.0.1 and for clients, from a CA that a test makes."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder, self._name = folder, x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.path = self._sign(name, self._key, 1, x509.BasicConstraints(True, None))

    def issue(self, name, days=1, password=None):
        """Return the paths of a new certificate and of its key."""
        key, key_path = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        encryption = serialization.NoEncryption()
        if password:
            encryption = serialization.BestAvailableEncryption(password)
        key_path.write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption))
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        return self._sign(name, key, days, address), str(key_path)

    def client_context(self, *certificate):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.path)
        if certificate:
            context.load_cert_chain(*certificate)
        return context

    def _sign(self, name, key, days, extension):
        now, path = datetime.now(UTC), self._folder / f"{name}.crt"
        builder = x509.CertificateBuilder(
            self._name,
            x509.Name.from_rfc4514_string(f"CN={name}"),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=7),
            now + timedelta(days=days),
        )
        certificate = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        path.write_bytes(certificate.public_bytes(PEM))
        return str(path)
