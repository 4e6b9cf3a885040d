"""Small configurations of nine families of model match eager with no fallback. `--sweep` runs every combination."""

import itertools

import pytest
import torch
import transformers as hf
from support import assert_same, compile_afresh

LAYER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 64, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
WHISPER = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in HALF.items()}

FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", TEXT | {"n_layer": 1, "n_embd": 16, "n_head": 2}),
    "bert": ("BertForMaskedLM", TEXT | LAYER),
    "llama": ("LlamaForCausalLM", TEXT | LAYER | {"num_key_value_heads": 1}),
    "qwen3": ("Qwen3ForCausalLM", TEXT | LAYER | {"num_key_value_heads": 1, "head_dim": 8}),
    "t5": (
        "T5ForConditionalGeneration",
        TEXT | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
    "vit": ("ViTForImageClassification", LAYER | {"image_size": 32, "patch_size": 8}),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8, "layer_type": "basic"}),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}),
    "whisper": (
        "WhisperForConditionalGeneration",
        TEXT | WHISPER | {"num_mel_bins": 8, "d_model": 16, "max_source_positions": 12, "decoder_start_token_id": 1},
    ),
}

IN_CI = {"bert-inference-static", "resnet-inference-static", "vit-inference-static"}
CASES = map("-".join, itertools.product(FAMILIES, ["inference", "training"], ["static", "dynamic"]))


def inputs_for(model, batch, length):
    ids = torch.randint(64, (batch, length))
    return {
        "input_ids": {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)},
        "pixel_values": {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.randint(2, (batch,))},
        "input_features": {"input_features": torch.randn(batch, 8, 24), "labels": ids},
    }[model.main_input_name]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in IN_CI else pytest.mark.sweep) for case in CASES]
)
def test_family(device, case):
    family, mode, sizes = case.split("-")
    name, settings = FAMILIES[family]
    kind, trains = getattr(hf, name), mode == "training"
    model = kind(kind.config_class(**settings)).to(device).train(trains).requires_grad_(trains)
    compiled = compile_afresh(
        model, dynamic=sizes == "dynamic", fullgraph=False, strict=True, rng="eager", simulate=None
    )

    def step(forward, inputs):
        torch.manual_seed(0)
        out = forward(**{name: value.to(device) for name, value in inputs.items()})
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return out.loss, out.logits, trains and torch.autograd.grad(out.loss, trained, allow_unused=True)

    for shape in [(4, 10), (5, 7)][: 1 + (sizes == "dynamic")]:
        inputs = inputs_for(model, *shape)
        # Convolutions in TF32 differ by more than the tolerance between cuDNN's algorithms.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_same(step(compiled, inputs), step(model, inputs), rtol=1e-3, atol=1e-4)
