"""Training steps of transformers' models with attention written out. `expert` is the same model with SDPA."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Gemma2Config, GPT2Config, LlamaConfig

from braze.tools.bench.work import BF16, DEVICE, Work, Workloads, labels

VOCABULARY = 32000

workload = Workloads()


def twins(kind: Any, batch: int, length: int, **sizes: Any) -> Work:
    def model(attention: str) -> torch.nn.Module:
        config = kind(vocab_size=VOCABULARY, use_cache=False, **sizes)
        with torch.device(DEVICE):
            built: torch.nn.Module = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        # Later releases refuse to build Gemma 2 with SDPA, which has no cap.
        config._attn_implementation = attention
        return built.to(BF16).train()

    eager, sdpa, ids = model("eager"), model("sdpa"), labels(VOCABULARY, batch, length)
    sdpa.load_state_dict(eager.state_dict(keep_vars=True), assign=True)
    steps = [lambda own=own: own(input_ids=ids, labels=ids).loss for own in (eager, sdpa)]
    return Work(steps[0], (), train=True, streaming=False, params=tuple(eager.parameters()), expert=steps[1])


@workload
def llama_train() -> Work:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return twins(LlamaConfig, 2, 2048, num_hidden_layers=4, **sizes)


@workload
def gemma2_train() -> Work:
    """SDPA leaves out the cap on the scores."""
    return twins(Gemma2Config, 2, 2048, num_hidden_layers=4, sliding_window=1024)


@workload
def gpt2_train() -> Work:
    return twins(GPT2Config, 8, 1024, n_layer=4, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
