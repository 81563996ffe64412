"""Where the service is, and how to connect to it."""

import re
from dataclasses import dataclass, field

import grpc

_ADDRESS = re.compile(r"(?:(https?)://)?([\w.-]+|\[[0-9a-f:.]+\])(?::(\d+))?/?", re.IGNORECASE)
_OPTIONS = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    # gRPC's own backoff grows to two minutes, which would outlast a restart of the service.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
]


@dataclass(frozen=True)
class Tls:
    """PEM data: a CA to trust in place of gRPC's roots, and a client certificate with its key."""

    ca: bytes | None = None
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.private_key is None):
            raise ValueError("a client certificate needs both `certificate` and `private_key`")


class Endpoint:
    def __init__(self, url: str, token: str, tls: Tls | None) -> None:
        if not (address := _ADDRESS.fullmatch(url.strip())):
            raise ValueError("the URL must be host:port, http://host:port or https://host:port")
        scheme, host, port = (address[1] or "").lower(), address[2], address[3]
        if tls and scheme != "https":
            raise ValueError("`tls` needs a URL that starts with https://")
        token = token.strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise ValueError("the token must be visible ASCII")
        self._tls = (tls or Tls()) if scheme == "https" else None
        self._target = f"dns:///{host}:{port or {'https': 443, 'http': 80, '': 50051}[scheme]}"
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()

    def open(self) -> grpc.Channel:
        if not (tls := self._tls):
            return grpc.insecure_channel(self._target, _OPTIONS)
        credentials = grpc.ssl_channel_credentials(tls.ca, tls.private_key, tls.certificate)
        return grpc.secure_channel(self._target, credentials, _OPTIONS)
