"""Run the command `scr`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from scr.config import DEFAULT_MODEL, InvalidInputError, Settings
from scr.flags import add_flags
from scr.text import printable


def serve_parser() -> argparse.ArgumentParser:
    """Return a parser of the flags that `scr serve` adds to SGLang's."""
    parser = argparse.ArgumentParser(
        prog="scr serve",
        usage="scr serve [MODEL] [any SGLang flag] [--scr-... flags]",
        description=f"Start SGLang with Suffix Cache Reuse. The default model is {DEFAULT_MODEL}.",
        epilog="`sglang serve --help` lists SGLang's own flags.",
        allow_abbrev=False,
    )
    add_flags(parser, Settings.model_fields)
    parser.add_argument(
        "--scr-disable",
        dest="disable",
        action="store_true",
        help="serve with SGLang's ordinary prefix cache, as a baseline",
    )
    parser.add_argument(
        "--scr-default-host",
        dest="default_host",
        metavar="ADDRESS",
        help="listen here unless --host or the --config file names another address",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scr", description="Suffix Cache Reuse for SGLang.")
    parser.add_argument("--version", action="version", version=f"scr {version('sglang-scr')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("serve", add_help=False, help="start an OpenAI-compatible server")
    commands.add_parser("status", add_help=False, help="what a running server has saved")
    commands.add_parser("replay", add_help=False, help="what it would save on a log of requests")
    commands.add_parser("agent", add_help=False, help="run an agent that edits its own context")
    words = list(sys.argv[1:] if argv is None else argv)
    command, flags = parser.parse_args(words[:1]).command, words[1:]
    if command == "serve":
        # -P keeps the working directory off the import path, where a folder named `kernels`
        # would hide the Hugging Face package that SGLang imports.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "scr_sglang", *flags])
    try:
        importlib.import_module(f"scr.{command}.command").main(flags)
    except (InvalidInputError, OSError) as error:
        sys.exit(printable(f"scr: {error}"))
    except MemoryError:
        sys.exit("scr: out of memory")
    except KeyboardInterrupt:
        sys.exit(130)
