"""`scr serve` with transfers so slow that an abort can come in the middle of one.

SGLang's child processes import the main module again, and so get the delay too.
"""

import logging
import sys
import time
from typing import Any

from mooncake import engine

from scr_sglang import launch

ABORTED = "Prefill transfer failed for request"  # What SGLang then logs, whichever side aborts.
_SECONDS = 0.03


class _Slow(engine.TransferEngine):
    def batch_transfer_sync_write(self, *args: Any) -> Any:
        time.sleep(_SECONDS)
        return super().batch_transfer_sync_write(*args)


def install() -> None:
    engine.TransferEngine = _Slow
    logging.getLogger("sglang.srt.disaggregation.prefill").setLevel(logging.DEBUG)


if __name__ in ("__main__", "__mp_main__"):
    install()
if __name__ == "__main__":
    launch.main(sys.argv[1:])
