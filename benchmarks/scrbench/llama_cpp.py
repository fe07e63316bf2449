"""This arm runs llama.cpp's `llama-server --cache-reuse 32` on the same float32 weights."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from scr.config import InvalidInputError
from scrbench import server
from scrbench.arms import Run, in_parallel
from scrbench.client import Client, Reply
from scrbench.workloads import Script


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, client: Client) -> None:
        self._client = client
        # It may close a connection after a stream, while the next request is on its way.
        client.http.headers["Connection"] = "close"

    def run(self, scripts: list[Script], new_tokens: int, concurrency: int) -> Run:
        """It has one slot, so scripts run one after another."""
        replies: list[list[Reply]] = []
        seconds = 0.0
        for script in scripts:
            self._client.post(
                "/completion", prompt=script.before or [1], n_predict=1, cache_prompt=False
            )

            def play(_: int, script: Script = script) -> list[Reply]:
                return [self._timed(turn, new_tokens) for turn in script.turns]

            run = in_parallel(1, 1, play)
            replies, seconds = replies + run.replies, seconds + run.seconds
        return Run(replies, seconds)

    def _timed(self, prompt: list[int], new_tokens: int) -> Reply:
        body = {"prompt": prompt, "n_predict": new_tokens, "temperature": 0, "ignore_eos": True}
        started, first, last = time.perf_counter(), 0.0, ""
        with self._client.http.stream("POST", "/completion", json={**body, "stream": True}) as sent:
            for line in sent.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    first, last = first or time.perf_counter(), line
        computed = json.loads(last.removeprefix("data: "))["timings"]["prompt_n"]
        meta = {"prompt_tokens": len(prompt), "cached_tokens": len(prompt) - computed}
        return Reply([], meta, first - started, time.perf_counter() - started)


@contextmanager
def running(program: str, model: str, context: int) -> Iterator[LlamaCpp]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_gguf(model, file)
        flags = ["--model", file, "--cache-reuse", 32, "--threads", torch.get_num_threads()]
        # Its host-memory cache would answer a repetition from the one before.
        flags += ["--ctx-size", context, "--parallel", 1, "--cache-ram", 0]
        with server.running(flags, spawn=server.command(program)) as started:
            yield LlamaCpp(Client(started.url))


def write_gguf(model: str, file: Path) -> None:
    patterns = ["*.json", "*.safetensors"]
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)
    )
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise InvalidInputError("--llama-server: only Llama models with plain RoPE are converted")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")  # Unused: prompts are sent as ids.
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Transformers pairs the two halves of a head; llama.cpp pairs neighbours.
                halves = weight.unflatten(0, (heads if "q_proj" in name else kv_heads, 2, -1))
                weight = halves.transpose(1, 2).flatten(0, 2)
            writer.add_tensor(names.get_name(name, (".weight",)), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
