"""A certificate authority of the tests' own."""

import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._authority, self.path = folder, trustme.CA(), folder / "ca.pem"
        self._authority.cert_pem.write_to_path(self.path)

    def issue(self, stem, *names):
        """Return the paths of a certificate and of its key."""
        issued = self._authority.issue_cert(*names or ["127.0.0.1"])
        cert, key = self._folder / f"{stem}.pem", self._folder / f"{stem}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key
