"""Reads --store. No error quotes the URL, since any part of a malformed one may be a password."""

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import unquote

from mixfeed.errors import InvalidArgument

Endpoint = tuple[str, int]  # a host and a port, or a Unix socket's path and 0

_URL = re.compile(
    r"(?P<scheme>unix|rediss?(?:\+sentinel|\+cluster)?)://(?:(?P<login>[^/?#]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?"
)
_HOST = re.compile(r"(?:(\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?)|\[([0-9a-fA-F:.]+)\])(?::(\d{1,5}))?")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_FORMS = {
    "": "redis://[USER:PASSWORD@]HOST[:PORT][/DB]",
    "sentinel": "redis+sentinel://[USER:PASSWORD@]HOST:PORT,.../MASTER[/DB]",
    "cluster": "redis+cluster://[USER:PASSWORD@]HOST:PORT,...",
}


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)


@dataclass(frozen=True)
class RedisUrl:
    shown: str  # without the login and the options
    kind: str  # "sentinel", "cluster" or empty
    endpoints: list[Endpoint]
    master: str
    database: int
    login: Login
    sentinel_login: Login
    tls_files: dict[str, str] | None  # None without TLS


def parse_url(text: str, password: str = "") -> RedisUrl:
    """`password` is that of --store-password-file."""
    if not text.isprintable() or not (url := _URL.fullmatch(text)):
        raise _malformed("it has an unknown scheme or a stray character", *_FORMS)
    transport, _, kind = url["scheme"].partition("+")
    known = _TLS_OPTIONS if transport == "rediss" else ()
    options = _options(url["query"], kind, "db", *known, *_SENTINEL_OPTIONS * (kind == "sentinel"))
    path, master = (url["path"] or "").strip("/"), ""
    if transport == "unix":
        if url["hosts"] or not path:
            raise _malformed("a socket is written unix:///PATH", kind)
        endpoints, path = [(unquote(url["path"]), 0)], ""
    else:
        endpoints = [_endpoint(host, kind) for host in url["hosts"].split(",")]
    if len(endpoints) > 1 and not kind:
        raise _malformed("several hosts need Sentinel or Cluster", *_FORMS)
    if kind == "sentinel":
        master, _, path = path.partition("/")
        if not master:
            raise _malformed("it lacks the master's name", kind)
    database = path or options.get("db", "0")
    if not re.fullmatch("0" if kind == "cluster" else "[0-9]{1,9}", database):
        raise _malformed("it names a database that cannot exist", kind)
    username, _, own_password = (url["login"] or "").partition(":")
    if password and own_password:
        raise InvalidArgument("--store and --store-password-file both give a password. Keep one.")
    return RedisUrl(
        shown=f"{url['scheme']}://{url['hosts']}{url['path'] or ''}",
        kind=kind,
        endpoints=endpoints,
        master=unquote(master),
        database=int(database),
        login=Login(unquote(username), password or unquote(own_password)),
        sentinel_login=Login(*(options.get(name, "") for name in _SENTINEL_OPTIONS)),
        tls_files=_tls_files(options) if transport == "rediss" else None,
    )


def _options(query: str | None, kind: str, *known: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in (query or "").split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    if not options.keys() <= set(known) or not all(options.values()):
        raise _malformed(f"an option is empty, or is not one of {', '.join(known)}", kind)
    return options


def _endpoint(text: str, kind: str) -> Endpoint:
    if host := _HOST.fullmatch(text):
        port = int(host[3] or (26379 if kind == "sentinel" else 6379))
        if 0 < port < 2**16:
            return host[1] or host[2], port
    raise _malformed("a host or a port is malformed", kind)


def _tls_files(options: dict[str, str]) -> dict[str, str]:
    files = {name: options[name] for name in _TLS_OPTIONS if name in options}
    subject = "ssl_ca_certs"
    try:
        context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
        subject = "ssl_certfile and ssl_keyfile"
        if files.keys() - {"ssl_ca_certs"}:
            # The empty password keeps OpenSSL from asking for one at the terminal.
            context.load_cert_chain(files.get("ssl_certfile", ""), files.get("ssl_keyfile"), "")
    except (OSError, ValueError) as error:
        raise InvalidArgument(
            f"Cannot load {subject} of --store: {error}. Name readable, unencrypted PEM files."
        ) from None
    return files


def _malformed(fault: str, *kinds: str) -> InvalidArgument:
    return InvalidArgument(
        f"--store is not a Redis URL: {fault}. Write {' or '.join(_FORMS[k] for k in kinds)}, with "
        "rediss for TLS, and with any special characters in a password percent-encoded."
    )
