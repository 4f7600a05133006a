"""JSON over HTTP, with timeouts and bounded retries."""

import http.client
import io
import json
import os
import re
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from tutelage.errors import ServerError, require

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
"""In seconds. Each pause between two attempts is twice the one before."""


class Refusal(ServerError):
    """The server is up, and said no."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


class Client:
    """Safe to share between threads. `role` names the server in messages, and the variable that holds its API key."""

    def __init__(self, url: str, role: str, *, timeout: float, retries: int) -> None:
        self._variable = f"TUTELAGE_{role.upper()}_API_KEY"
        # A URL that is refused may hold a password, so no message repeats it.
        require(
            re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./~%-]*)?", url, re.ASCII),
            f"The {role}'s URL must be like http://host:8000, with no password or query. Keys go in {self._variable}.",
        )
        self.url = url.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
        self.name = f"The {role} at {self.url}"
        self.timeout, self.retries = timeout, retries
        self._key = os.environ.get(self._variable, "").strip()
        require(re.fullmatch(r"[!-~]*", self._key), f"{self._variable} holds a space or an odd character. Set it anew.")
        loopback = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({} if loopback else None))

    def call(self, path: str, body: object = None, *, retries: int | None = None) -> Any:
        """POST `body`, or GET without one. Returns the reply's JSON value, or its text if it has none."""
        attempts = 1 + (self.retries if retries is None else retries)
        for attempt in range(attempts):
            asked = 0.0
            try:
                with self._opener.open(self._request(path, body), timeout=self.timeout) as response:
                    return _read(response)
            except urllib.error.HTTPError as error:
                fault = f"answered {path} with {error.code}: {self.quote(_complaint(error))}"
                if error.code < 500 and error.code not in (408, 429):
                    advice = f" Check {self._variable}." if error.code in (401, 403) else ""
                    raise Refusal(f"{self.name} {fault}.{advice}", error.code) from None
                wait = error.headers.get("Retry-After", "")
                asked = float(wait) if wait.isdecimal() else 0.0
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)
                slow = isinstance(cause, TimeoutError)
                fault = f"did not answer in {self.timeout:g} s" if slow else f"cannot be reached: {self.quote(cause)}"
            if attempt + 1 < attempts:
                pause(attempt, asked)
        raise ServerError(f"{self.name} {fault} ({attempts} attempt(s)). Check that the server is up, then run again.")

    def quote(self, said: object) -> str:
        """A server's words as one short line, without the key and without anything that could steer a terminal."""
        text = str(said).replace(self._key, "***") if self._key else str(said)
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.strip()[:300]).rstrip(".")

    def _request(self, path: str, body: object) -> urllib.request.Request:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        return urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)


def pause(attempt: int, at_least: float = 0.0) -> None:
    time.sleep(min(max(FIRST_PAUSE * 2 ** min(attempt, 16), at_least), LONGEST_PAUSE))


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would turn a POST into a GET, and hand the key to another host."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def _read(response: Any) -> Any:
    """vLLM 0.16 sends some errors under status 200, with their true status inside."""
    reply = _parse(raw := response.read())
    if isinstance(reply, dict) and isinstance(error := reply.get("error"), dict):
        status = error["code"] if isinstance(error.get("code"), int) else 500
        raise urllib.error.HTTPError(response.url, status, "an error", response.headers, io.BytesIO(raw))
    return reply


def _parse(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except ValueError:
        return raw.decode(errors="replace")


def _complaint(error: urllib.error.HTTPError) -> object:
    try:
        with error:
            said = _parse(error.read())
    except (OSError, http.client.HTTPException):
        said = None
    for key in ("error", "message", "detail"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return said or error.reason
