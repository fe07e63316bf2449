"""`scr serve` in seconds: import SGLang once, and fork instead of spawning.

Forking would hide a plugin that fails to load in a spawned child, so some tests start normally.
"""

import asyncio
import gc
import importlib
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections import defaultdict
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from unittest.mock import patch

from prometheus_client import values

from scr_sglang import launch
from scr_sglang.cpu import mode

MODELS = ("llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma4", "gpt2", "gpt_oss")
MODELS += ("deepseek_v2", "minimax_m2", "ministral3", "pixtral", "transformers")
MODELS += ("nemotron_h", "granitemoe", "kimi_linear", "mllama4")
PROCESSORS = ("gemma4", "llava", "mllama4", "pixtral", "qwen_vl", "transformers_auto")


def import_sglang():
    mode.enter(1, "auto")  # Each server sets what depends on its own dtype.
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    names = [module.name for module in pkgutil.iter_modules([folder])]
    unused = [name for name in names if not name.startswith(MODELS) or "2_vl" in name]
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    importlib.import_module("sgl_kernel")
    for name in ("entrypoints.http_server", "managers.scheduler", "models.registry"):
        importlib.import_module(f"sglang.srt.{name}")
    for name in ("admission", "arrival", "lifecycle", "refresh", "waiting"):
        importlib.import_module(f"scr_sglang.scheduler.{name}")
    # For Mistral 3, SGLang would import every model of Transformers to learn these two names.
    from sglang.srt.models.llava import LlavaForConditionalGeneration as Llava

    names = {
        "PixtralVisionConfig": "PixtralVisionModel",
        "Ministral3Config": "Ministral3ForCausalLM",
    }
    Llava._config_cls_name_to_arch_name_mapping = lambda *_: names
    # For a model with vision, SGLang would import every processor that it has, in two processes.
    from sglang.srt.multimodal import processors

    for name in PROCESSORS:
        importlib.import_module(f"{processors.__name__}.{name}")
    for module in pkgutil.iter_modules(processors.__path__, f"{processors.__name__}."):
        sys.modules.setdefault(module.name, ModuleType(module.name))
    # For gpt-oss, the Responses route would download the Harmony vocabulary.
    from sglang.srt.entrypoints.openai import serving_responses

    serving_responses.get_stop_tokens_for_assistant_actions = list


def patch_without_a_full_search():
    """After each hook, SGLang searches all modules for the old function.

    In a forked child that copies the whole heap, so the modules loaded by now are indexed here.
    """
    from sglang.srt.plugins import hook_registry

    indexed, holders = set(sys.modules), defaultdict(set)
    for name, module in list(sys.modules.items()):
        for value in list(getattr(module, "__dict__", {}).values()):
            if type(value) is FunctionType:
                holders[value].add(name)

    def search(old, new, owner, everywhere=hook_registry._propagate_patch):
        if isinstance(owner, type):  # No module holds a method.
            return 0
        if old not in holders:
            return everywhere(old, new, owner)
        names = holders[old] | (sys.modules.keys() - indexed)
        fewer = SimpleNamespace(modules={name: sys.modules[name] for name in names})
        with patch.object(hook_registry, "sys", fewer):
            return everywhere(old, new, owner)

    hook_registry._propagate_patch = search


def poll_sooner():
    """The warm-up and the health check sleep a whole second before they first look."""
    from sglang.srt.entrypoints import http_server

    for module in (time, asyncio):
        hurried = SimpleNamespace(**vars(module))
        hurried.sleep = lambda seconds, sleep=module.sleep: sleep(seconds / 4)
        setattr(http_server, module.__name__, hurried)


class Tokenizers:
    """A server loads its tokenizer four times. This loads each distinct one once, before a fork."""

    def __init__(self):
        from sglang.srt.managers.detokenizer_manager import get_tokenizer
        from sglang.srt.plugins.hook_registry import _propagate_patch

        self.load, self.by_content, self.by_folder = get_tokenizer, {}, {}
        _propagate_patch(get_tokenizer, self.get, None)

    def prepare(self, folder):
        config = json.loads(Path(folder, "config.json").read_text())
        files = sorted([*Path(folder).glob("token*"), *Path(folder).glob("chat_template*")])
        if "vision_config" not in config:  # Such a model's processor loads its own.
            content = config["model_type"], *(file.read_bytes() for file in files)
            if content not in self.by_content:
                self.by_content[content] = self.load(folder)
                gc.freeze()
            self.by_folder[folder] = self.by_content[content]

    def get(self, folder, *args, **kwargs):
        if folder not in self.by_folder:
            return self.load(folder, *args, **kwargs)
        self.by_folder[folder].name_or_path = folder
        return self.by_folder[folder]


@cache
def _shared_value():
    shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ
    return values.MultiProcessValue() if shared else values.MutexValue


def serve(flags, env, log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    # SGLang read this switch before the fork.
    sys.modules["sglang.srt.managers.scheduler"].TEST_RETRACT = "SGLANG_TEST_RETRACT" in env
    # So did Prometheus' client, and SGLang names the folder for it only later.
    values.ValueClass = lambda *args, **kwargs: _shared_value()(*args, **kwargs)
    if card := os.environ.get("TEST_CARD"):
        pkgutil.resolve_name("support.cards:install")(int(card))
    for change in os.environ.get("TEST_PATCH", "").split():
        pkgutil.resolve_name(change)()
    if faults := os.environ.get("TEST_FAULTS"):
        pkgutil.resolve_name("support.self_check_faults:try_each")(faults.split())
    if function := os.environ.get("TEST_CALL"):
        result = pkgutil.resolve_name(function)(*flags)
        return Path(f"{log}.json").write_text(json.dumps(result))
    launch.main(flags)


def main():
    """For each line of input, start a server and answer with its process id."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.set_threshold(100_000)  # Importing leaves little garbage, and a large heap to search.
    import_sglang()
    poll_sooner()
    tokenizers = Tokenizers()
    patch_without_a_full_search()
    gc.freeze()  # Or each collection in a child would copy the whole heap.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        flags, env, log = json.loads(line)
        folders = [folder for flag, folder in pairwise(flags) if flag == "--model-path"]
        if folders and Path(folders[-1]).is_dir():
            tokenizers.prepare(folders[-1])
        if not (pid := os.fork()):
            return serve(flags, env, log)
        print(pid, file=answers)


if __name__ == "__main__":
    main()
