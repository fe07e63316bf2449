"""Log when a request whose id is `traced` first enters each of the project's modules."""

import os
import sys
import time

from scr_sglang.scheduler import arrival


def trace():
    met = set()

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(("scr.", "scr_sglang.")) and module not in met:
            met.add(module)
            os.write(1, f"\nmet {time.monotonic_ns()} {module}\n".encode())

    sys.setprofile(note)


def install():
    from scr_sglang.api import identity  # It reads the settings, so not before they are set.

    async def read_body(original, request, read=identity.read_body):
        if b"traced" in await request.body():
            trace()
        return await read(original, request)

    def arrive(original, scheduler, received, *args, right=arrival.arrive, **kwargs):
        if received.rid == "traced":
            trace()
        return right(original, scheduler, received, *args, **kwargs)

    identity.read_body, arrival.arrive = read_body, arrive
