"""A trainer feeds a language model to a separate inference job, which is killed and restarted.

Run it with `python examples/feed_an_inference_job.py`. It needs `transformers`, and downloads
distilgpt2. It starts the two jobs with `commbackend run`, as two terminals could.
"""

import argparse
import hashlib
import os
import signal
import socket
import subprocess
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import commbackend as cb

MODEL, STEPS, FATAL_STEP = "distilbert/distilgpt2", 6, 3
TEXT = "A trainer sends its weights to an inference job, and only what has changed travels."


def digest(weights):
    """Of the bits that the inference job should hold."""
    result = hashlib.sha256()
    for name in sorted(weights):
        result.update(weights[name].bfloat16().view(torch.uint8).numpy())
    return result.hexdigest()


def train(address):
    cb.init()  # the trainer's own world, which the other job's death does not touch
    link = cb.open_link("weights", address, rank=0, size=2)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    # At the learning rates of RL, few of a step's changes survive the rounding to bfloat16.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for step in range(STEPS):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        cb.barrier()
        while True:
            try:
                link.broadcast_object_list([step], 0)
                sent = cb.send_weights(model, link)
                link.broadcast_object_list(reply := [None, None], 1)
                break
            except cb.PeerError as error:
                print(f"step {step}: {error}")
                link = cb.open_link("weights", address, rank=0, size=2)
        assert reply[0] == digest(model.state_dict())
        print(f"step {step}: sent {sent / 1e6:5.1f} MB, the same bits; it says {reply[1]!r}")
    link.broadcast_object_list([None], 0)


def serve(address, fatal_step):
    cb.init()
    link = cb.open_link("weights", address, rank=1, size=2)
    # Its weights are random until the trainer's arrive.
    config = AutoConfig.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("The weather today is", return_tensors="pt")
    while True:
        link.broadcast_object_list(order := [None], 0)
        if order[0] is None:
            return
        if order[0] == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        cb.recv_weights(model, link)
        tokens = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
        link.broadcast_object_list([digest(model.state_dict()), tokenizer.decode(tokens[0])], 1)


def run_both_jobs():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = [sys.executable, "-m", "commbackend", "run", "-n", "1", __file__, "--address", address]
    trainer = subprocess.Popen([*job, "train"])
    try:
        status = subprocess.call([*job, "serve", "--fatal-step", str(FATAL_STEP)])
        assert status == 128 + signal.SIGKILL
        print("the inference job was killed; starting it again", flush=True)
        subprocess.check_call([*job, "serve"])
        return trainer.wait()
    finally:
        trainer.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["train", "serve"], help="(default: both)")
    parser.add_argument("--address", default="127.0.0.1:29600", help="where the trainer listens")
    parser.add_argument("--fatal-step", type=int, help="at which the inference job is killed")
    arguments = parser.parse_args()
    if arguments.role == "train":
        train(arguments.address)
    elif arguments.role == "serve":
        serve(arguments.address, arguments.fatal_step)
    else:
        sys.exit(run_both_jobs())
