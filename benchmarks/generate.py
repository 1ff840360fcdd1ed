"""Generates greedily on two ranks under one engine, and writes the tokens and times as JSON.

tokens_per_second.py starts it, in the engine's environment.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PROMPT = "The fastest way for two programs to share memory is"
#: Attention runs on all the heads, since two ranks cannot share an odd number of them.
WHOLE_HEADS = {
    **{f"model.layers.*.self_attn.{name}_proj": "colwise_gather_output" for name in "qkv"},
    "model.layers.*.self_attn.o_proj": "rowwise_split_input",
}

#: From the number of tokens wanted to their ids.
Generate = Callable[[int], list[int]]


@contextmanager
def under_transformers(model: str, backend: str) -> Iterator[Generate]:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.distributed import DistributedConfig

    dist.init_process_group(backend)
    split: Any = AutoModelForCausalLM.from_pretrained(
        model, distributed_config=DistributedConfig(tp_plan=WHOLE_HEADS), dtype=torch.bfloat16
    )
    prompt = AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")

    def generate(count: int) -> list[int]:
        ids = split.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return list(ids[0, -count:].tolist())

    yield generate
    dist.destroy_process_group()


@contextmanager
def under_vllm(model: str) -> Iterator[Generate]:
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 256, "max_num_seqs": 1, "kv_cache_memory_bytes": 2**26}
    # Eagerly, since compiling takes minutes.
    engine = LLM(model, dtype="bfloat16", tensor_parallel_size=2, enforce_eager=True, **small)

    def generate(count: int) -> list[int]:
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return list(engine.generate(PROMPT, greedy, use_tqdm=False)[0].outputs[0].token_ids)

    yield generate


ENGINES: dict[str, Callable[..., Any]] = {
    "transformers": under_transformers,
    "vllm": under_vllm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("settings", type=json.loads, help="the engine's arguments, as JSON")
    parser.add_argument("tokens", type=int)
    parser.add_argument("repeats", type=int)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()

    seconds = []
    with ENGINES[options.engine](**options.settings) as generate:
        generate(4)  # warms up
        for _ in range(options.repeats):
            start = time.perf_counter()
            tokens = generate(options.tokens)
            seconds.append(time.perf_counter() - start)
        if os.environ.get("RANK", "0") == "0":
            options.output.write_text(json.dumps({"tokens": tokens, "seconds": seconds}))


if __name__ == "__main__":
    main()
