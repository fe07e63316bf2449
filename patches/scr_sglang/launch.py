"""`scr serve` fills in SGLang's flags and starts its server."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from scr.cli import serve_parser
from scr.config import DEFAULT_MODEL, InvalidInputError, Settings, env_name
from scr.flags import given_flags
from scr_sglang.cpu import mode as cpu_mode
from scr_sglang.plugin import BACKEND

_CACHE = "--radix-cache-backend"
_ALIASES = {
    "--model-path": ("--model",),
    "--tp-size": ("--tensor-parallel-size", "--tp"),
    "--dp-size": ("--data-parallel-size", "--dp"),
    "--pp-size": ("--pipeline-parallel-size", "--pp"),
    _CACHE: tuple(_CACHE[:end] for end in range(len("--radix-c"), len(_CACHE))),  # Abbreviations.
}
_READ = (*_ALIASES, "--config", "--device", "--dtype")


def main(argv: Sequence[str] | None = None) -> None:
    flags = prepare(sys.argv[1:] if argv is None else argv)
    serve(flags)


def prepare(argv: Sequence[str]) -> list[str]:
    """Set this process's environment, and return the flags for SGLang. Imports no SGLang."""
    parser = serve_parser()
    own, flags = parser.parse_known_args(argv)
    if unknown := [flag for flag in flags if flag.startswith("--scr-")]:
        parser.error(f"unknown flag {unknown[0]}")
    if flags and not flags[0].startswith("-"):
        flags.insert(0, "--model-path")
    # The environment is how they reach SGLang's other processes.
    os.environ.update({env_name(name): value for name, value in given_flags(own).items()})
    try:
        settings = Settings.load()
        given = _given(flags)
    except InvalidInputError as error:
        parser.error(str(error))
    cache = given.get(_CACHE)
    if own.disable and cache == BACKEND:
        parser.error(f"--scr-disable conflicts with {_CACHE} {BACKEND}: drop one of them")
    if not own.disable and cache not in (None, BACKEND):
        parser.error(f"{_CACHE} selects another cache: drop it, or add --scr-disable")

    defaults = {"--model-path": DEFAULT_MODEL, "--enable-cache-report": ""}
    if not own.disable:
        defaults[_CACHE] = BACKEND
    if settings.shadow or settings.audit:
        defaults["--enable-metrics"] = ""
    if own.default_host:
        defaults["--host"] = own.default_host
    if cpu_mode.wanted(given.get("--device")):
        print("scr: no GPU in use, so this is the portable CPU mode.", file=sys.stderr)
        ranks = math.prod(int(given.get(f"--{kind}-size", 1)) for kind in ("tp", "dp", "pp"))
        defaults |= cpu_mode.enter(ranks, given.get("--dtype", "float32"))
    # Ours go first, so that SGLang lets an abbreviated flag of the user's win.
    added = [word for item in defaults.items() if item[0] not in given for word in item if word]
    return added + flags


def serve(flags: list[str]) -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    try:
        run_server(prepare_server_args(flags))
    except InvalidInputError as error:
        sys.exit(f"scr: {error}")
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _given(flags: list[str]) -> dict[str, str]:
    """Return the SGLang flags that the user set, with the values of those in `_READ`."""
    parser = argparse.ArgumentParser(prog="scr serve", add_help=False, allow_abbrev=False)
    for flag in _READ:
        kind = int if flag.endswith("-size") else str
        parser.add_argument(flag, *_ALIASES.get(flag, ()), dest=flag, type=kind)
    read, rest = parser.parse_known_args(flags)
    given = {flag.partition("=")[0]: "" for flag in rest if flag.startswith("--")}
    given |= {flag: str(value) for flag, value in vars(read).items() if value is not None}
    if "--config" not in given:
        return given
    try:
        config = yaml.safe_load(Path(given["--config"]).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InvalidInputError(f"--config: {error}") from None
    if not isinstance(config, dict):
        raise InvalidInputError("--config: the file must map flag names to values")
    canonical = {alias: flag for flag, aliases in _ALIASES.items() for alias in aliases}
    named = {"--" + str(key).replace("_", "-"): str(value) for key, value in config.items()}
    return {canonical.get(flag, flag): value for flag, value in named.items()} | given
