"""Use a prefill server and a decode server as one. They transfer by Mooncake's TCP, on loopback."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import orjson

from scrbench.client import Client
from scrbench.server import free_port

ENV = {"SGLANG_HOST_IP": "127.0.0.1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
_GENERATING = ("/generate", "/v1/")


class Pair:
    def __init__(self) -> None:
        self.bootstrap_port = free_port()

    def flags(self, mode: str) -> list[object]:
        own = ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", "mooncake_tcp"]
        return [*own, "--disaggregation-bootstrap-port", self.bootstrap_port]

    def client(self, prefill: str, decode: str, api_key: str | None = None) -> Client:
        return Client(prefill, api_key, _ToBoth(httpx.URL(decode), self.bootstrap_port))


class _ToBoth(httpx.BaseTransport):
    """It does a router's work, and also passes on the routes that a router lacks."""

    def __init__(self, decode: httpx.URL, bootstrap_port: int) -> None:
        self._decode, self._port = decode, bootstrap_port
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._http, self._threads = httpx.HTTPTransport(limits=limits), ThreadPoolExecutor(256)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if request.method != "POST":
            return self._http.handle_request(request)
        body = orjson.loads(request.read())
        generates = request.url.path.startswith(_GENERATING)
        if generates:
            several = isinstance(body.get("input_ids", [0])[0], list)
            rooms = [secrets.randbits(62) for _ in body["input_ids"]] if several else None
            body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._port}
            body["bootstrap_room"] = rooms or secrets.randbits(62)
        headers = {name: own for name, own in request.headers.items() if name != "content-length"}

        def send(port: int | None) -> httpx.Response:
            url, more = request.url.copy_with(port=port), request.extensions
            own = httpx.Request("POST", url, headers=headers, json=body, extensions=more)
            return self._http.handle_request(own)

        def finish_prefill() -> httpx.Response:
            (response := send(request.url.port)).read()
            return response

        prefill = self._threads.submit(finish_prefill)
        response = send(self._decode.port)
        if not (generates and body.get("stream")) and not (first := prefill.result()).is_success:
            response.close()
            return httpx.Response(first.status_code, content=first.content)
        return response
