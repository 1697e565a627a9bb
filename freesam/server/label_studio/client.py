"""Fetching a task's image from the operator's Label Studio, and from nowhere else. Imports no torch."""

from collections.abc import AsyncGenerator

import httpx2

from freesam.errors import FreesamError, first_line
from freesam.server import limits

KEY_VARIABLE = "LABEL_STUDIO_API_KEY"
_TIMEOUT_SECONDS = 30


class LabelStudio:
    def __init__(self, address: str, key: str | None) -> None:
        """key: a personal access token, or a legacy token."""
        base = _parse(address.rstrip("/") + "/")
        if base is None or base.scheme not in ("http", "https") or not base.host or base.query:
            example = "such as http://localhost:8080"
            raise FreesamError(f"--label-studio takes Label Studio's address, {example}, not {address!r}")
        if key and not (key.isascii() and key.isprintable()):
            raise FreesamError(f"{KEY_VARIABLE} must be printable ASCII")
        self._base, self._key, self._tls = base, key, httpx2.create_ssl_context()

    def locate(self, link: str) -> httpx2.URL:
        """The URL of a link in a task's data, which is usually a path."""
        base, url = self._base, _parse(link)
        if url is not None and not url.scheme and not url.host:
            path = url.raw_path  # under a prefix, Label Studio writes some paths with it and some without
            url = base.copy_with(raw_path=base.raw_path + path.removeprefix(base.raw_path).lstrip(b"/"))
        if url is None or (url.scheme, url.host, url.port) != (base.scheme, base.host, base.port):
            rule = "images are fetched only from the address given as --label-studio"
            raise FreesamError(f"{rule}, and the task's is {link.partition('?')[0][:200]!r}")
        return url

    async def fetch(self, url: httpx2.URL) -> AsyncGenerator[bytes]:
        """The file's bytes. No redirect is followed and no proxy is used, since either leads elsewhere."""
        try:
            async with httpx2.AsyncClient(
                verify=self._tls, timeout=_TIMEOUT_SECONDS, follow_redirects=False, trust_env=False
            ) as client:
                headers = {"Authorization": await self._authorization(client)} if self._key else {}
                async with client.stream("GET", url, headers=headers) as reply:
                    _require_success(reply)
                    size = 0
                    async for chunk in reply.aiter_bytes():
                        if (size := size + len(chunk)) > limits.MAX_UPLOAD:
                            limit = f"{limits.MAX_UPLOAD / limits.MIB:g} MiB"
                            raise limits.Refusal(413, f"the task's image is over the limit of {limit}")
                        yield chunk
        except httpx2.HTTPError as error:
            raise limits.Refusal(424, f"no answer from Label Studio: {first_line(error)}") from error

    async def _authorization(self, client: httpx2.AsyncClient) -> str:
        if str(self._key).count(".") != 2:
            return f"Token {self._key}"
        # A personal access token is a JWT, and only good for getting a short-lived one.
        reply = await client.post(self._base.join("api/token/refresh/"), json={"refresh": self._key})
        _require_success(reply)
        try:
            return f"Bearer {reply.json()['access']}"
        except (ValueError, LookupError, TypeError) as error:
            raise limits.Refusal(424, "Label Studio gave no access token: check --label-studio") from error


def _parse(text: str) -> httpx2.URL | None:
    try:
        return httpx2.URL(text)
    except (httpx2.InvalidURL, ValueError):
        return None


def _require_success(reply: httpx2.Response) -> None:
    problem = f"Label Studio answered {reply.status_code} for {reply.url.path}"
    if reply.is_redirect:
        raise limits.Refusal(424, f"{problem}, and redirects are not followed")
    if reply.status_code in (401, 403):
        raise limits.Refusal(424, f"{problem}: set {KEY_VARIABLE} to a valid access token")
    if not reply.is_success:
        raise limits.Refusal(424, problem)
