"""The examples' ranks, at a small size. The scripts themselves run under `slow`."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import commbackend as cb
from commbackend.testing import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def both_examples(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    if cb.get_rank() == 0:
        torch.manual_seed(0)
        sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4}
        model = GPT2LMHeadModel(
            GPT2Config(**sizes, bos_token_id=1, eos_token_id=1, tie_word_embeddings=False)
        )
        for parameter in model.parameters():  # the biases too, which start at zero
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    cb.barrier()
    generation = runpy.run_path(str(EXAMPLES / "tensor_parallel_generation.py"))["on_each_rank"]
    training = runpy.run_path(str(EXAMPLES / "ddp_training.py"))["on_each_rank"]
    return generation(folder, torch.tensor([[5, 6, 7]]), 8), training(2)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(both_examples, 2, "shm", args=(str(tmp_path_factory.mktemp("model")),))[0]


@pytest.mark.programs
def test_generation_matches_one_process(results):
    tokens = {name: tokens for name, (_, tokens) in results[0].items()}
    assert tokens["Gloo"] == tokens["shm"] == tokens["one process"] != tokens["communication off"]


@pytest.mark.programs
def test_training_matches_one_process(results):
    matches = {name: difference < 1e-5 for name, _, _, difference in results[1]}
    assert matches == {"Gloo": True, "shm": True, "communication off": False}


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ddp_training.py", "tensor_parallel_generation.py"])
def test_script(script):
    output = subprocess.check_output([sys.executable, EXAMPLES / script], text=True)
    assert "Gloo and shm both match one process." in output


@pytest.mark.slow
def test_a_flipped_bit_is_found():
    script = EXAMPLES / "find_a_flipped_bit.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    assert "The runs first differ on rank 1 in step 37" in output
