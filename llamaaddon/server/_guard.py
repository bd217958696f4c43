"""Who may call: the name by which the server was reached, the calling web page, and the key."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from llamaaddon.server._errors import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?")
_ORIGIN = re.compile(r"\*|null|[a-z][\w+.-]*://[^/\s*]+")


class Guard:
    """Any web page can send a request to this machine, and point its own name at it to read the answer."""

    def __init__(
        self,
        app: ASGIApp,
        hosts: Collection[str],
        origins: Collection[str],
        respond: Callable[[Scope, Refusal], ASGIApp],
    ) -> None:
        self._app, self._hosts, self._origins = app, {"localhost", *hosts}, set(origins)
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._objection(scope) if scope["type"] == "http" else None
        await (self._respond(scope, refusal) if refusal else self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_ours(_name_in(host), scope):
            return _foreign("Host", host, "--allow-host, or allowed_hosts")
        if origin is None or origin.partition("://")[2] == host or {"*", origin} & self._origins:
            return None
        return _foreign("Origin", origin, "--allow-origin, or allowed_origins")

    def _is_ours(self, name: str, scope: Scope) -> bool:
        if name in self._hosts or "*" in self._hosts:
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified or name in (scope.get("server") or ())


class Key:
    def __init__(self, key: str | None) -> None:
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
            raise ValueError("the API key must not be empty, and takes ASCII without spaces, as headers do")
        self._digest = None if key is None else _digest(key)

    def check(self, headers: Headers) -> None:
        if self._digest is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(_digest(key), self._digest) for key in offered):
            raise Refusal(
                "the API key is wrong" if any(offered) else "send the API key as `Authorization: Bearer KEY`",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def as_host(text: str) -> str:
    """As it stands in the header, without the port."""
    host = text.lower() if isinstance(text, str) else ""
    if not (name := host if host == "*" else _name_in(host) or _name_in(f"[{host.partition('%')[0]}]")):
        raise ValueError(f"a host is * or one name or address, as in llm.example; not {text!r}")
    return name


def as_origin(text: str) -> str:
    """As a browser sends it."""
    if not (isinstance(text, str) and _ORIGIN.fullmatch(origin := text.lower().removesuffix("/"))):
        raise ValueError(f"an origin is * or a scheme and a host, as in http://localhost:3000; not {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _digest(key: str) -> bytes:
    """Of one length for every key, so that comparing tells nothing of that either."""
    return hashlib.sha256(key.encode()).digest()


def _name_in(host: str) -> str:
    found = _HOST.fullmatch(host)
    return found[1] or found[2] if found else ""


def _foreign(header: str, value: str, remedy: str) -> Refusal:
    return Refusal(f"the {header} {value!r:.100} is not allowed; see {remedy}", header, status=403)
