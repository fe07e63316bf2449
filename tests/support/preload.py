"""What the fork server imports."""

from support.fast_start import import_sglang

import_sglang()
