"""Checks the TLS files at the beginning of a start. OpenSSL's own errors name no file or flag."""

import ssl
from contextlib import suppress

from server.errors import LaunchError
from server.http.options import TlsFiles

_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED


def check_tls_files(files: TlsFiles) -> None:
    """Raise `LaunchError` unless the files make a certificate that a client could accept."""
    client = _trusting("--ssl-certfile", files.certfile)
    if files.ca_certs:
        _trusting("--ssl-ca-certs", files.ca_certs)
    if _has_expired(_load_key(files), client):
        raise LaunchError(f"The certificate in --ssl-certfile {files.certfile} has expired.")


def _trusting(flag: str, path: str) -> ssl.SSLContext:
    """Return a client's context that trusts the certificates in a file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The file need not hold the root.
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise LaunchError(f"{flag} {path} holds no valid certificate in PEM format.") from None
    except OSError as error:
        raise LaunchError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    return context


def _load_key(files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    where = f"--ssl-keyfile {files.keyfile}" if files.keyfile else files.certfile
    try:
        context.load_cert_chain(files.certfile, files.keyfile, _refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            message = f"The key in {where} is not the key of the certificate in {files.certfile}."
        elif error.reason in (None, "PEM_LIB"):
            remedy = "" if files.keyfile else " Give --ssl-keyfile."
            message = f"{where} holds no private key in PEM format.{remedy}"
        else:
            message = f"OpenSSL refuses --ssl-certfile {files.certfile}: {error.reason}."
        raise LaunchError(message) from None
    except OSError as error:
        raise LaunchError(f"Cannot read {where}: {error.strerror}.") from None
    return context


def _refuse_password() -> str:
    """Stop OpenSSL from asking for a password on the terminal, which would hang the start."""
    raise LaunchError("The TLS key is encrypted. Decrypt it with `openssl pkey`.")


def _has_expired(server: ssl.SSLContext, client: ssl.SSLContext) -> bool:
    """Begin a handshake in memory, since the `ssl` module cannot read a file's dates."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client_end = client.wrap_bio(to_client, to_server)
    server_end = server.wrap_bio(to_server, to_client, server_side=True)
    try:
        for end in (client_end, server_end, client_end):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        return error.verify_code == _EXPIRED
    return False
