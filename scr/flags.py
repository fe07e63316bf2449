"""Offer settings as `--scr-...` flags. `Settings` checks their values."""

import argparse
from collections.abc import Iterable
from typing import Any

from scr.config import Settings, env_name, flag_name


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        field = Settings.model_fields[name]
        how: dict[str, Any] = {"action": "append", "metavar": "VALUE"}
        if field.annotation is bool:
            how = {"action": "append_const", "const": "true"}
        text = f"{field.description} (default {field.default}; also {env_name(name)})"
        parser.add_argument(flag_name(name), dest=name, help=text, **how)


def given_flags(args: argparse.Namespace) -> dict[str, str]:
    """Return each setting's last value. The values of `--scr-session-header` add up."""
    return {
        name: ",".join(values) if name == "session_header" else values[-1]
        for name in Settings.model_fields
        if (values := getattr(args, name, None))
    }
