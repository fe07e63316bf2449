"""Launch commands after SGLang's cookbook, each with a tiny model of its architecture.

Parser and memory flags are left out, and several ranks or workers become two.
"""

from typing import NamedTuple

from scr_sglang.releases import VERSION

STRATEGY = "--mamba-radix-cache-strategy extra_buffer"
LAZY = f"{STRATEGY}_lazy"
AGENTIC = "--enable-hierarchical-cache --enable-linear-replayssm-spec --kv-cache-dtype fp8_e4m3"
# SGLang 1.0 has dropped the name, and asks for what it stood for.
TOKENSPEED = "tokenspeed_mla" if VERSION == "0.5.23" else "cutedsl_mla --kv-cache-dtype fp8_e4m3"


class Command(NamedTuple):
    family: str
    flags: str = ""
    draft: str | None = None  # An algorithm of `scrbench.drafts`.


ACCEPTED = {
    "qwen3.5-397b": Command("qwen3_5_moe_vision", f"--tp 2 {STRATEGY}", "NEXTN"),
    "qwen3.5-no-mtp": Command("qwen3_5_moe_vision", "--tokenizer-worker-num 2"),
    "qwen3.6-latency": Command("qwen3_5_vision", STRATEGY, "NEXTN"),
    "qwen3.6-throughput": Command("qwen3_5_vision"),
    "qwen3.8": Command(
        "qwen3_5_vision", f"{LAZY} --kv-cache-dtype fp8_e4m3 --attention-backend flashinfer"
    ),
    "qwen3.8-latency": Command("qwen3_5_vision", STRATEGY),
    "qwen3.8-draft": Command("qwen3_5_vision", LAZY, "NEXTN"),
    "qwen3-coder-next": Command("qwen3_next", "--tp 2"),
    "gpt-oss": Command("gpt_oss", "--tp 2"),
    "gpt-oss-draft": Command("gpt_oss", "", "EAGLE3"),
    "gemma4": Command("gemma4"),
    "kimi-k2": Command("deepseek_v3", "--tp 2"),
    "kimi-k2-throughput": Command("deepseek_v3", "--tp 2 --attn-dp-size 2"),
    "minimax-m2": Command("minimax_m2", "--tp 2"),
    "devstral-small-2": Command("ministral3"),
    "qwen3.5-agentic": Command("qwen3_5_vision", AGENTIC, "NEXTN"),
    "gemma4-latency": Command("gemma4", "", "ASSISTANT"),
    "nemotron-3": Command("nemotron_h", "--tp 2"),
    "llama4": Command("llama4", "--tp 2 --enable-multimodal"),
    "kimi-k2-tokenspeed": Command("deepseek_v3", f"--attention-backend {TOKENSPEED}"),
}
# Not in the cookbook: an ordinary model, one with windows, and one without a native class.
PLAIN = {name: Command(name) for name in ("llama", "gemma3", "smollm3")}
# Nor are these ways to deploy. The last is a prefill server with a decode server.
DEPLOYED = {
    "pipeline": Command("llama", "--pp-size 2"),
    "rollouts": Command("qwen3_moe", "--enable-return-routed-experts"),
    "apart": Command("llama"),
}
