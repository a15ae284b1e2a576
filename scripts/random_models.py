"""Write Hugging Face model folders and PEFT adapter folders with random weights, offline and without torch.

The weights are scaled so that attention, positions, images and adapters each move log-probabilities by
far more than the tests' tolerance. The default shapes are tiny, and are ones that the GPU kernels take.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]
Folder = str | os.PathLike[str]

TOKENIZER_SIZE = 384
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]
# Each word becomes one token, as far as the vocabulary has room. "Ġ" is a space and "Ċ" a newline.
MERGED_WORDS = (
    "ĊĊ User Assistant user assistant What Ġis Ġin Ġthe Ġpicture Ġand Ġof Ġto Ġthis Describe Hello "
    "Ġcolours Ġthree Name Ġcat Ġdog Ġwith Ġanswer Ġfrom"
)
LLAMA_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IDEFICS3_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
    "{% if message['content'][0]['type'] != 'image' %}{{ ' ' }}{% endif %}"
    "{% for part in message['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEXT_CONFIG: Config = {
    "model_type": "llama",
    "vocab_size": TOKENIZER_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
VISION_CONFIG: Config = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_channels": 3,
    "image_size": 32,
    "patch_size": 4,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class _Weights:
    """Random tensors under their Hugging Face names."""

    def __init__(self, seed: int, dtype: str) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._rng = np.random.default_rng(seed)
        self._dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def normal(self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> None:
        values = self._rng.standard_normal(shape, dtype=np.float32)
        values *= std
        values += mean
        self.tensors[name] = values.astype(self._dtype, copy=False)

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = False, gain: float = 1.0) -> None:
        self.normal(f"{name}.weight", (outputs, inputs), gain * inputs**-0.5)
        if bias:
            self.normal(f"{name}.bias", (outputs,), 0.2)

    def norm(self, name: str, width: int, *, bias: bool = False) -> None:
        self.normal(f"{name}.weight", (width,), 0.2, mean=1.0)
        if bias:
            self.normal(f"{name}.bias", (width,), 0.2)


def write_llama(folder: Folder, *, seed: int = 0, **config_overrides: Any) -> Path:
    """Write a Llama. Overrides go into config.json; `dtype="bfloat16"` also sets the stored type."""
    config = {"architectures": ["LlamaForCausalLM"], "dtype": "float32", **TEXT_CONFIG, **config_overrides}
    weights = _Weights(seed, config["dtype"])
    _add_decoder(weights, "model", config, tied=config["tie_word_embeddings"])
    return _write_model(Path(folder), config, weights, LLAMA_TEMPLATE, stop_token="<|im_end|>")


def write_idefics3(
    folder: Folder,
    *,
    seed: int = 0,
    text: Config | None = None,
    vision: Config | None = None,
    **config_overrides: Any,
) -> Path:
    """Write an Idefics3, or with `model_type="smolvlm"` a SmolVLM. An image splits into at most 2x2 crops.

    `text`, `vision` and the other overrides go into text_config, vision_config and the top of config.json.
    """
    family = "SmolVLM" if config_overrides.get("model_type") == "smolvlm" else "Idefics3"
    text, vision = {**TEXT_CONFIG, **(text or {})}, {**VISION_CONFIG, **(vision or {})}
    config: Config = {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": "idefics3",
        "dtype": text.get("dtype", "float32"),
        "image_token_id": SPECIAL_TOKENS.index("<image>"),
        "pad_token_id": 2,
        "scale_factor": 2,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        "vision_config": vision,
        **config_overrides,
    }
    weights = _Weights(seed, config["dtype"])
    _add_decoder(weights, "model.text_model", text, tied=config["tie_word_embeddings"])
    _add_tower(weights, "model.vision_model", vision)
    merged_width = vision["hidden_size"] * config["scale_factor"] ** 2
    weights.linear("model.connector.modality_projection.proj", merged_width, text["hidden_size"])
    folder = _write_model(Path(folder), config, weights, IDEFICS3_TEMPLATE, stop_token="<end_of_utterance>")

    crop_size = vision["image_size"]
    features_per_crop = (crop_size // vision["patch_size"] // config["scale_factor"]) ** 2
    processor = {"processor_class": f"{family}Processor"}
    _write_json(folder / "processor_config.json", {**processor, "image_seq_len": features_per_crop})
    image_settings = {
        "image_processor_type": f"{family}ImageProcessor",
        "do_image_splitting": True,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "max_image_size": {"longest_edge": crop_size},
        "size": {"longest_edge": 2 * crop_size},
        "resample": 1,
    }
    _write_json(folder / "preprocessor_config.json", {**processor, **image_settings})
    return folder


def linear_shapes(model_folder: Folder) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of every linear layer of a model, by module name, a tied head included."""
    shapes = {}
    for file in sorted(Path(model_folder).glob("*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                shape = tensors.get_slice(name).get_shape()
                if len(shape) == 2 and "position_embedding" not in name:
                    module = "lm_head" if "embed_tokens" in name else name.removesuffix(".weight")
                    shapes[module] = (shape[0], shape[1])
    return dict(sorted(shapes.items()))


def write_adapter(
    folder: Folder,
    model_folder: Folder,
    *,
    rank: int = 8,
    alpha: float = 16,
    targets: str = r"^(?!lm_head)",
    seed: int = 0,
    **config_overrides: Any,
) -> Path:
    """Write a LoRA adapter on the linear layers in whose names the regex `targets` is found.

    Overrides go into adapter_config.json; `rank_pattern` also shapes the tensors.
    """
    modules = {name: shape for name, shape in linear_shapes(model_folder).items() if re.search(targets, name)}
    if not modules:
        raise ValueError(f"no linear layer of {model_folder} matches {targets!r}")
    config: Config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(model_folder),
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(modules),
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
        **config_overrides,
    }
    weights = _Weights(seed + 1000, "float32")
    rank_pattern = config.get("rank_pattern") or {}
    for name, (outputs, inputs) in modules.items():
        own_rank = next((r for key, r in rank_pattern.items() if re.match(rf"(.*\.)?({key})$", name)), rank)
        weights.linear(f"base_model.model.{name}.lora_A", inputs, own_rank)
        # With plain scaling, the update is 0.3 times the size of the layer's own output.
        weights.linear(f"base_model.model.{name}.lora_B", own_rank, outputs, gain=0.3 * rank / alpha)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "adapter_config.json", config)
    save_file(weights.tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


def _add_decoder(weights: _Weights, prefix: str, config: Config, *, tied: bool) -> None:
    width, mlp_width, vocab_size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config["head_dim"] or width // config["num_attention_heads"]
    query_width, key_width = (head_dim * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    head_gain = 2.0
    embedding_std = head_gain * width**-0.5 if tied else 1.0
    weights.normal(f"{prefix}.embed_tokens.weight", (vocab_size, width), embedding_std)
    for index in range(config["num_hidden_layers"]):
        layer, bias = f"{prefix}.layers.{index}", config["attention_bias"]
        weights.norm(f"{layer}.input_layernorm", width)
        # Larger queries keep attention from being an average that hides the positions.
        weights.linear(f"{layer}.self_attn.q_proj", width, query_width, bias=bias, gain=2.0)
        weights.linear(f"{layer}.self_attn.k_proj", width, key_width, bias=bias)
        weights.linear(f"{layer}.self_attn.v_proj", width, key_width, bias=bias)
        weights.linear(f"{layer}.self_attn.o_proj", query_width, width, bias=bias)
        weights.norm(f"{layer}.post_attention_layernorm", width)
        weights.linear(f"{layer}.mlp.gate_proj", width, mlp_width, bias=config["mlp_bias"])
        weights.linear(f"{layer}.mlp.up_proj", width, mlp_width, bias=config["mlp_bias"])
        weights.linear(f"{layer}.mlp.down_proj", mlp_width, width, bias=config["mlp_bias"])
    weights.norm(f"{prefix}.norm", width)
    if not tied:
        weights.linear("lm_head", width, vocab_size, gain=head_gain)


def _add_tower(weights: _Weights, prefix: str, config: Config) -> None:
    width, mlp_width, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    embeddings = f"{prefix}.embeddings"
    weights.normal(f"{embeddings}.patch_embedding.weight", (width, 3, patch, patch), 1 / patch)
    weights.normal(f"{embeddings}.patch_embedding.bias", (width,), 0.2)
    num_patches = (config["image_size"] // patch) ** 2
    weights.normal(f"{embeddings}.position_embedding.weight", (num_patches, width), 0.5)
    for index in range(config["num_hidden_layers"]):
        layer = f"{prefix}.encoder.layers.{index}"
        weights.norm(f"{layer}.layer_norm1", width, bias=True)
        weights.linear(f"{layer}.self_attn.q_proj", width, width, bias=True, gain=2.0)
        for name in ("k_proj", "v_proj", "out_proj"):
            weights.linear(f"{layer}.self_attn.{name}", width, width, bias=True)
        weights.norm(f"{layer}.layer_norm2", width, bias=True)
        weights.linear(f"{layer}.mlp.fc1", width, mlp_width, bias=True)
        weights.linear(f"{layer}.mlp.fc2", mlp_width, width, bias=True)
    weights.norm(f"{prefix}.post_layernorm", width, bias=True)


def _make_tokenizer() -> Tokenizer:
    """A byte-level BPE tokenizer of TOKENIZER_SIZE tokens, the special ones first."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in MERGED_WORDS.split():
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < TOKENIZER_SIZE:
                merges.append((word[: end - 1], word[end - 1]))
                tokens.append(word[:end])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def _write_model(folder: Path, config: Config, weights: _Weights, template: str, *, stop_token: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": SPECIAL_TOKENS.index(stop_token)})
    save_file(weights.tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _make_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "GPT2Tokenizer",
        "add_prefix_space": False,
        "bos_token": "<|im_start|>",
        "eos_token": stop_token,
        "pad_token": "<|im_end|>",
        "unk_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
    }
    _write_json(folder / "tokenizer_config.json", tokenizer_config)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def _write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
