"""Reach a running `scr serve` from a command. Its key is `SGLANG_API_KEY`."""

import os

import httpx

from scr.config import InvalidInputError, Settings


class Remote:
    def __init__(self, url: str, seconds: float) -> None:
        """It waits so many `seconds` for an answer."""
        key, self._url = os.environ.get("SGLANG_API_KEY"), url
        try:
            self.http = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(seconds, connect=10),
                limits=httpx.Limits(keepalive_expiry=2),  # SGLang closes idle connections.
            )
            self.info = self.get("/server_info").json()
        except InvalidInputError:
            raise
        except (httpx.InvalidURL, ValueError) as error:
            raise InvalidInputError(f"{url} is no SGLang server: {error}") from None
        if isinstance(self.info, dict) and self.info.get("disaggregation_mode") == "decode":
            raise InvalidInputError(f"{url} only decodes: ask its prefill servers")
        if not isinstance(self.info, dict) or "scr" not in self.info:
            raise InvalidInputError(f"{url} does not serve with Suffix Cache Reuse")
        if not Settings.model_fields.keys() <= self.info["scr"].keys():
            raise InvalidInputError(f"{url} runs an older release of Suffix Cache Reuse")

    def get(self, route: str) -> httpx.Response:
        try:
            response = self.http.get(route)
        except httpx.HTTPError as error:
            raise InvalidInputError(f"cannot reach {self._url}: {error}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise InvalidInputError(f"{self._url} wants its API key: set SGLANG_API_KEY")
        if not response.is_success:
            raise InvalidInputError(f"{self._url} answers {route} with {response.status_code}")
        return response
