"""Small models of the transformers package, and what forward hooks say that they should get.

Samples, positions, the stream's width and the vocabulary are all 8, so that no shape tells them
apart. `python -m tests.reader.survey` prints what `surveyed` finds for each.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode

from nhl_lightning import measure, read_ladder
from tests import hooks, networks, oracle

N = 8
#: Each config takes those that it has.
_BY_SIZE = {
    N: "hidden_size d_model n_embd embedding_size vocab_size num_labels projection_dim",
    2 * N: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts_per_tok",
}
SIZES = {key: size for size, keys in _BY_SIZE.items() for key in keys.split()}
SIZES |= {"head_dim": 4, "d_kv": 4, "num_experts": 4, "num_local_experts": 4, "rotary_dim": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
FUNCTIONS = ("relu", "gelu", "silu", "tanh", "sigmoid", "softplus", "mul")


@dataclass
class Setup:
    kind: str
    #: "tokens" has a label a position, and "text" one a sample; the others are in `data`.
    task: str = "tokens"
    options: dict = field(default_factory=dict)
    #: The modules, by a part of their names, that run along the padded sequence; "" is all.
    masked: str | None = ""
    #: Those whose positions are not the targets'.
    unpaired: tuple = ()
    #: Those that hold (positions, samples, neurons), or (samples, neurons, positions).
    positions_first: bool = False
    channels_first: tuple = ()


def seq2seq(kind, **options):
    return Setup(kind, "pairs", options, "encoder", ("encoder",))


def image(kind, task="images", **options):
    return Setup(kind, task, options, None)


PATCHES = {"image_size": 8, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2}
TOWER = {key: SIZES[key] for key in SIZES if "hidden_s" in key or "num_" in key or "inter" in key}
SETUPS = {
    "GPT-2": Setup("GPT2LMHeadModel"),
    "GPT-J": Setup("GPTJForCausalLM"),
    "GPT-NeoX": Setup("GPTNeoXForCausalLM"),
    "OPT": Setup("OPTForCausalLM", options={"word_embed_proj_dim": N}),
    "BLOOM": Setup("BloomForCausalLM"),
    "Falcon": Setup("FalconForCausalLM"),
    "Llama": Setup("LlamaForCausalLM"),
    "Mistral": Setup("MistralForCausalLM", options={"sliding_window": 3}),
    "Mixtral": Setup("MixtralForCausalLM", options={"experts_implementation": "eager"}),
    "Qwen2": Setup("Qwen2ForCausalLM"),
    "Qwen3": Setup("Qwen3ForCausalLM"),
    "Gemma 2": Setup("Gemma2ForCausalLM"),
    "Phi": Setup("PhiForCausalLM"),
    "Phi-3": Setup("Phi3ForCausalLM"),
    "OLMo 2": Setup("Olmo2ForCausalLM"),
    "Mamba": Setup("MambaForCausalLM", options={"state_size": N}, channels_first=("mixer",)),
    "Mamba2": Setup(
        "Mamba2ForCausalLM",
        options={"num_heads": 4, "n_groups": 1, "state_size": N, "chunk_size": 4},
        channels_first=("mixer",),
    ),
    "RWKV": Setup("RwkvForCausalLM", options={"attention_hidden_size": N}),
    "BERT": Setup("BertForMaskedLM"),
    "RoBERTa": Setup("RobertaForTokenClassification"),
    "DistilBERT": Setup("DistilBertForSequenceClassification", "text"),
    "ELECTRA": Setup("ElectraForTokenClassification"),
    "DeBERTa-v2": Setup("DebertaV2ForTokenClassification", options={"relative_attention": True}),
    "ModernBERT": Setup("ModernBertForTokenClassification", options={"local_attention": 4}),
    "XLNet": Setup(
        "XLNetForTokenClassification", options={"d_inner": 16, "d_head": 4}, positions_first=True
    ),
    "Longformer": Setup("LongformerForTokenClassification", options={"attention_window": 4}),
    "T5": seq2seq("T5ForConditionalGeneration"),
    "BART": seq2seq("BartForConditionalGeneration"),
    "Pegasus": seq2seq("PegasusForConditionalGeneration"),
    "Whisper": Setup(
        "WhisperForConditionalGeneration",
        "speech",
        {"num_mel_bins": N, "max_source_positions": N, "max_target_positions": N},
        None,
        ("encoder",),
        channels_first=("encoder",),
    ),
    "Wav2Vec2": Setup(
        "Wav2Vec2ForSequenceClassification",
        "audio",
        {"conv_dim": [N, N], "conv_stride": [2, 2], "conv_kernel": [2, 2]}
        | {"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 2}
        | {"classifier_proj_size": N},
        None,
        channels_first=("conv",),
    ),
    "ViT": image("ViTForImageClassification", **PATCHES),
    "DINOv2": image("Dinov2ForImageClassification", **PATCHES),
    "Swin": image(
        "SwinForImageClassification",
        image_size=8,
        patch_size=1,
        embed_dim=N,
        window_size=2,
        depths=[2, 1],
        num_heads=[2, 2],
    ),
    "ConvNeXt": image("ConvNextForImageClassification", **STAGES, patch_size=2),
    "ResNet": image("ResNetForImageClassification", **STAGES, layer_type="basic"),
    "SegFormer": image(
        "SegformerForSemanticSegmentation",
        "pixels",
        num_encoder_blocks=2,
        sr_ratios=[2, 1],
        patch_sizes=[3, 3],
        strides=[1, 2],
        num_attention_heads=[2, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=N,
        hidden_sizes=[8, 8],
        depths=[1, 1],
    ),
    "CLIP": Setup(
        "CLIPModel",
        "captions",
        {"text_config": SIZES, "vision_config": TOWER | PATCHES},
        "text_model",
    ),
    "PatchTST": Setup(
        "PatchTSTForPrediction",
        "series",
        {"num_input_channels": N, "context_length": 2 * N, "prediction_length": N}
        | {"patch_length": 2, "patch_stride": 2, "loss": "mse"},
        None,
    ),
}


def built(setup):
    kind = getattr(transformers, setup.kind)
    default = kind.config_class()
    # Some sizes have two names, of which the options may give one.
    taken = {default.attribute_map.get(key, key) for key in setup.options}
    free = (key for key in SIZES if default.attribute_map.get(key, key) not in taken)
    sizes = {key: SIZES[key] for key in free if _is_option(default, key)}
    model = kind(kind.config_class(**sizes | setup.options)).eval()
    # At their default start the layers are so small that their numbers would all look alike.
    hooks.moved(model, 0.2)
    return model


def _is_option(config, key):
    is_derived = isinstance(getattr(type(config), key, None), property) and key != "num_labels"
    return hasattr(config, key) and not is_derived


def data(task):
    """The arguments, the targets and the mask."""
    ids, mask = networks.text(N, N)
    ids = (2 + ids % 6) * mask
    text, labels = {"input_ids": ids, "attention_mask": mask.long()}, torch.arange(N) % 3
    pixels, others = {"pixel_values": torch.randn(N, 3, N, N)}, torch.randint(2, N, (N, N))
    inputs, targets = {
        "tokens": (text, others % 3),
        "text": (text, labels),
        "pairs": (text | {"decoder_input_ids": others}, others % 3),
        "speech": (
            {"input_features": torch.randn(N, N, 2 * N), "decoder_input_ids": others},
            others % 3,
        ),
        "audio": ({"input_values": torch.randn(N, 4 * N)}, labels),
        "images": (pixels, labels),
        "pixels": (pixels, torch.randint(3, (N, N, N))),
        "captions": (text | pixels, labels),
        "series": ({"past_values": torch.randn(N, 2 * N, N)}, torch.randn(N, N, N)),
    }[task]
    return inputs, targets, mask


class _Functions(TorchFunctionMode):
    """Sees the activations and gated products that no module returns."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in FUNCTIONS:
            self.note(result)
        return result


def seen_by_hooks(model, inputs):
    """Each (module's name, tensor, whether an activation module gave it)."""
    seen, names, handles = [], [""], []

    def note(values, is_activation=False):
        if (tensor := hooks.first_tensor(values)) is not None and tensor.is_floating_point():
            seen.append((names[-1], tensor, is_activation))

    def leave(module, _, returned):
        kind = type(module).__name__
        note(returned, hooks.is_activation(module) or kind.endswith(("Activation", "Gelu")))
        names.pop()

    for name, module in model.named_modules():

        def enter(_, given, name=name):
            names.append(name)
            note(given)

        handles += [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]
    with torch.no_grad(), _Functions(note):
        model(**inputs)
    for handle in handles:
        handle.remove()
    return seen


def tables(setup, name, values):
    """The ways to read a tensor as (samples, positions, neurons)."""
    if values.ndim < 2 or values.numel() % (N * values.shape[-1]):
        return []
    if setup.positions_first and values.ndim == 3 and name.startswith("transformer."):
        values = values.transpose(0, 1)
    found = [values.reshape(N, -1, values.shape[-1])]
    is_image = values.ndim == 4 and setup.task in ("images", "pixels")
    if len(values) == N and values.ndim > 2 and (is_image or _among(name, setup.channels_first)):
        found.append(values.flatten(2).mT)
    return [oracle.array(table) for table in found]


def _among(name, parts):
    return any(part in name for part in parts)


def expected(setup, name, table, targets, mask, scales):
    """The numbers of one feature set, if its kernel scale is near one of these."""
    is_masked = setup.masked is not None and setup.masked in name and table.shape[1] == N
    kept = oracle.array(mask) > 0 if is_masked else np.ones(table.shape[:2], bool)
    averaged = setup.task not in ("tokens", "pairs", "speech", "pixels")
    rows = table.mean(1, where=kept[..., None]) if averaged else table[kept]
    if not np.isclose(scales, np.mean(rows**2), rtol=1e-2).any() or not np.ptp(rows, 0).any():
        return {}
    labels = None if _among(name, setup.unpaired) else targets.reshape(N, -1).squeeze(1)
    tags = hooks.layer_scalars("layer_1", (table, table, kept), None, labels, averaged)
    return {tag.partition("/")[0]: value for tag, value in tags.items()}


def _agree(found, numbers):
    return found.keys() == numbers.keys() and all(
        abs(found[key] - value) <= 1e-3 * max(abs(value), 0.1) for key, value in numbers.items()
    )


def surveyed(setup):
    """The number of feature sets, those that match no hook, and the activations that got none."""
    torch.manual_seed(0)
    model, (inputs, targets, mask) = built(setup), data(setup.task)
    wanted = ["alignment", "alignment_debiased", "kernel_scale", "participation_ratio"]
    numbers = measure(model, inputs, targets, quantities=wanted)
    parts = {
        part: {t.partition("/")[0]: float(v) for t, v in numbers.items() if t.endswith(f"/{part}")}
        for part in read_ladder(model, inputs).feature_sets
    }
    scales = np.array([found["nhl_kernel_scale"] for found in parts.values()])
    wrong, missed = set(parts), []
    for name, values, is_activation in seen_by_hooks(model, inputs):
        matched = set()
        for table in tables(setup, name, values):
            own = expected(setup, name, table, targets, mask, scales)
            matched |= {part for part, found in parts.items() if _agree(found, own)}
        wrong -= matched
        missed += [name] if is_activation and not matched else []
    return len(parts), sorted(wrong), missed


if __name__ == "__main__":
    for title, setup in SETUPS.items():
        print(title, *surveyed(setup), sep=" | ", flush=True)
