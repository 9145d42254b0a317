"""The sampler alone, beside transformers' `generate` and llama.cpp, all in float32.

Each of a batch's prompts is 32 random tokens, so nothing is shared, and each answer has 64. Prefill counts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from apart import apart
from workloads import Workload, prepare

BATCHES, PROMPT, NEW, REPEATS = (1, 16, 64), 32, 64, 2
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{'output' if x == 'o' else x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def timed(generate: Callable[[list[list[int]], int], object], warm_up: int) -> list[float]:
    rng, rates = np.random.default_rng(0), []
    for batch in BATCHES:
        seconds = []
        for tokens in (warm_up, *[NEW] * REPEATS):
            prompts, began = rng.integers(100, 40_000, (batch, PROMPT)).tolist(), time.perf_counter()
            generate(prompts, tokens)
            seconds.append(time.perf_counter() - began)
        rates.append(batch * NEW / statistics.median(seconds[1:]))
    return rates


def run_jaxrl(model: str) -> list[float]:
    import jaxrl

    policy = jaxrl.load(model, dtype="float32")
    return timed(lambda prompts, tokens: policy.generate(prompts, max_tokens=tokens), NEW)


def run_transformers(model: str) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    def generate(prompts: list[list[int]], tokens: int) -> None:
        ids = torch.tensor(prompts)
        network.generate(ids, attention_mask=ids > 0, max_new_tokens=tokens, do_sample=True, top_k=0)

    return timed(generate, 2)


def run_llama_cpp(model: Path, program: str) -> list[float]:
    """Its benchmark feeds random tokens and draws none, so it needs no vocabulary and pays for no sampling."""
    import gguf
    from safetensors.flax import load_file

    config, file = json.loads((model / "config.json").read_text()), model.parent / "model.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("no_vocab")
    for add, key in [
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ]:
        add(config[key])
    for name, tensor in load_file(model / "model.safetensors").items():
        for old, new in _GGUF_NAMES.items():
            name = name.replace(old, new)
        writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    sizes = ["-npp", PROMPT, "-ntg", NEW, "-npl", ",".join(map(str, BATCHES)), "-c", 256 * max(BATCHES)]
    command = [program, "-m", file, *sizes, "-ctk", "f32", "-ctv", "f32", "--output-format", "jsonl"]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    return [
        row["pl"] * NEW / row["t"] for row in map(json.loads, filter(lambda x: "{" in x, output.splitlines()))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--llama-cpp", metavar="PROGRAM", help="llama-batched-bench; needs the gguf package")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare(Workload(), 1, Path(folder))
        model = Path(folder, "model")
        rates = {"jaxrl": apart(sys.executable, run_jaxrl, str(model))[0]}
        if arguments.transformers:
            rates["transformers"] = apart(arguments.transformers, run_transformers, str(model))[0]
        if arguments.llama_cpp:
            rates["llama.cpp"] = run_llama_cpp(model, arguments.llama_cpp)
    print(f"{'tokens/s at batch':<18}", *(f"{batch:6}" for batch in BATCHES))
    for system, row in rates.items():
        print(f"{system:<18}", *(f"{rate:6.0f}" for rate in row))


if __name__ == "__main__":
    main()
