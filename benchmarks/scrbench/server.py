"""Start a server on loopback, and stop it with all its children."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

STRICT_MEMORY_CHECKS = {
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    "SGLANG_CHECK_KV_PAGE_INVARIANTS": "1",
}
SCR_SERVE = (sys.executable, "-m", "scr", "serve")

# Starts a process group from flags, more environment and a log file, and returns its id.
Spawn = Callable[[list[str], Mapping[str, str], Path], int]


class StartError(RuntimeError):
    """The message ends with the server's last output."""


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    pid: int
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def alive(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False

    def memory(self) -> int:
        """Return the resident bytes of all its processes."""
        root = psutil.Process(self.pid)
        return sum(p.memory_info().rss for p in (root, *root.children(recursive=True)))


def state_dtype(dtype: str) -> dict[str, str]:
    """Return the environment for a hybrid in `dtype`, whose state SGLang would keep in bfloat16."""
    return {"SGLANG_MAMBA_CONV_DTYPE": dtype}


def command(*words: str) -> Spawn:
    def spawn(flags: list[str], env: Mapping[str, str], log: Path) -> int:
        with log.open("wb") as file:
            return subprocess.Popen(
                [*words, *flags],
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            ).pid

    return spawn


def free_port() -> int:
    """Return a port below those that the kernel hands out, which might be taken meanwhile."""
    for port in random.SystemRandom().sample(range(10_000, 20_000), 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise StartError("No port from 10000 to 19999 was free.")


@contextmanager
def running(
    flags: Sequence[object],
    env: Mapping[str, str] | None = None,
    spawn: Spawn | None = None,
    timeout: float = 1800,
    health: str = "/health",
) -> Iterator[Server]:
    """Run `scr serve`, or what `spawn` starts, until the block ends."""
    port = free_port()
    words = [*map(str, flags), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory(prefix="scr-server-") as folder:
        log = Path(folder, "log")
        log.touch()
        # SGLang's health check would otherwise generate, and be counted.
        env = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **(env or {})}
        pid = (spawn or command(*SCR_SERVE))(words, env, log)
        server = Server(f"http://127.0.0.1:{port}", pid, log)
        try:
            _wait(server, timeout, health)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _wait(server: Server, timeout: float, health: str) -> None:
    deadline = time.monotonic() + timeout
    with httpx.Client(trust_env=False) as http:
        while server.alive() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(server.url + health).is_success:
                    return
            time.sleep(0.2)
    what = f"was not ready in {timeout:.0f} s" if server.alive() else "stopped at start"
    raise StartError(f"The server {what}. Its last output:\n{server.output()[-6000:]}")
