"""Choose, once, the adapter for the SGLang release that is installed."""

from importlib.util import find_spec

import sglang

from scr_sglang.releases.base import Release
from scr_sglang.releases.v0_5 import Release05
from scr_sglang.releases.v1_0 import Release10

TESTED_VERSIONS = ("0.5.23", "1.0.1")
VERSION: str = sglang.__version__

# A build from source may carry any version, so this goes by a module that 1.0 added.
release: Release = Release10() if find_spec("sglang.srt.managers.req") else Release05()
