"""Folders of real certificates, in cert-manager's layout."""

import ssl


def issue(folder, authority, *names, trusted=None, **options):
    """`authority` is a trustme.CA. `trusted` goes into ca.crt in its place."""
    certificate = authority.issue_cert(*names or ["disagg"], **options)
    folder.mkdir(exist_ok=True)
    (folder / "tls.crt").write_bytes(b"".join(pem.bytes() for pem in certificate.cert_chain_pems))
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    (trusted or authority).cert_pem.write_to_path(folder / "ca.crt")
    return {"path": str(folder)}


def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context
