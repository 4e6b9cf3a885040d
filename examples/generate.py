"""Greedy generation with a pretrained model and a static cache, compared with eager's tokens.

python examples/generate.py "The three laws of robotics are"
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A compiler is a program that")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--tokens", type=int, default=32)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
cache = StaticCache(model.config, max_cache_len=prompt.input_ids.shape[1] + args.tokens)


def generate(label: str) -> list[int]:
    cache.reset()
    start = time.perf_counter()
    # Left to itself on a GPU, transformers would compile the model with Inductor.
    settings = {"do_sample": False, "disable_compile": True, "pad_token_id": tokenizer.eos_token_id}
    tokens = model.generate(**prompt, max_new_tokens=args.tokens, past_key_values=cache, **settings)[0].tolist()
    print(f"{label}: {time.perf_counter() - start:.2f} s")
    return tokens


expected = generate("eager")
model.forward = torch.compile(model.forward, backend="braze", dynamic=False, options={"strict": True})
for label in ("braze, compiling", "braze"):
    if generate(label) != expected:
        raise SystemExit("the tokens differ from eager's")
print(tokenizer.decode(expected))
print("The tokens equal eager's.")
