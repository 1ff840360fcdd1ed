"""Generates text with a GPT-2 that is split among ranks: on Gloo, on shm, and switched off.

It starts its own ranks, and checks the tokens against the whole model's in one process. It needs
`pip install transformers`, and downloads the model on its first run.
"""

import argparse
import copy
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import commbackend as cb
from commbackend.testing import run_ranks


def split(model, group):
    """A copy with this rank's share of the attention heads and of each MLP's hidden units."""
    rank, size = group.rank(), group.size()

    def keep_outputs(layer, sections=1):
        for name, whole in list(layer.named_parameters()):
            own = whole.unflatten(-1, (sections, size, -1))[..., rank, :].flatten(-2)
            setattr(layer, name, nn.Parameter(own.contiguous()))
        layer.nf //= size

    def keep_inputs(layer):
        layer.weight = nn.Parameter(layer.weight.chunk(size)[rank].clone())
        layer.bias = nn.Parameter(layer.bias * (rank == 0))  # the sum must hold it once
        layer.register_forward_hook(lambda _, inputs, part: dist.all_reduce(part, group=group))

    model = copy.deepcopy(model)
    for block in model.transformer.h:
        if block.attn.num_heads % size:
            raise ValueError(f"{size} ranks cannot share {block.attn.num_heads} heads evenly")
        keep_outputs(block.attn.c_attn, sections=3)  # queries, keys and values
        keep_inputs(block.attn.c_proj)
        block.attn.split_size //= size
        block.attn.num_heads //= size
        keep_outputs(block.mlp.c_fc)
        keep_inputs(block.mlp.c_proj)
    return model


def generate(model, prompt, count):
    """The seconds per token, and the tokens. A first, short run warms up."""
    for tokens in (2, count):
        start = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=0,
        )
    return (time.perf_counter() - start) / count, output[0].tolist()


@torch.no_grad()
def on_each_rank(name, prompt, count):
    """`run_ranks` has called `commbackend.init`, so torch's default group is on shm."""
    whole = GPT2LMHeadModel.from_pretrained(name)
    runs = {"Gloo": generate(split(whole, dist.new_group(backend="gloo")), prompt, count)}
    own_part = split(whole, dist.group.WORLD)
    runs["shm"] = generate(own_part, prompt, count)
    warnings.filterwarnings("ignore", "communication is off")
    with cb.comm_off("all_reduce"):
        runs["communication off"] = generate(own_part, prompt, count)
    if dist.get_rank() == 0:
        runs["one process"] = generate(whole, prompt, count)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--prompt", default="The fastest way to share memory is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    if min(options.ranks, options.tokens, len(options.prompt)) < 1:
        parser.error("--ranks and --tokens must be at least 1, and --prompt not empty")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    arguments = (options.model, torch.tensor([tokenizer.encode(options.prompt)]), options.tokens)
    runs = run_ranks(on_each_rank, options.ranks, "shm", args=arguments, timeout="1h")[0]
    print(f"{'':18}{'ms/token':>9}   text")
    for name, (seconds, tokens) in runs.items():
        print(f"{name:18}{seconds * 1e3:9.2f}   {tokenizer.decode(tokens)!r}")
    if not runs["Gloo"][1] == runs["shm"][1] == runs["one process"][1]:
        raise SystemExit("The tokens differ from one process's.")
    print("Gloo and shm both match one process.")


if __name__ == "__main__":
    main()
