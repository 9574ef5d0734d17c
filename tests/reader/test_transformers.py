"""Models of the transformers package, built small from their configs, against forward hooks."""

import pytest
import torch

from nhl_lightning import measure, read_ladder
from tests import hooks, networks, oracle
from tests.hooks import Layout

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SMALL = {**SIZES, **WORDS, "intermediate_size": 24}


def build(kind, **options):
    model = getattr(transformers, kind)
    return model(model.config_class(**options))


def assert_as_hooks_say(model, inputs, labels, layout, logit_scale=1.0):
    # At their default start the layers are so small that half the tags would pass as zeros.
    hooks.moved(model, 0.2)
    baseline, start = read_ladder(model, inputs), hooks.moved(model)
    expected = hooks.scalars(model, inputs, labels, layout, start, averaged=labels.ndim == 1)
    if logit_scale != 1:
        expected["nhl_group_norm/lm_head"] *= logit_scale
    oracle.assert_scalars(measure(model, inputs, labels, baseline=baseline), expected)
    return baseline


#: Each is (class, options, blocks, the layers that read a gated product).
TEXT = {
    "gpt2": ("GPT2LMHeadModel", SIZES | WORDS, ("transformer.h.*",), ()),
    "distilbert": (
        "DistilBertForSequenceClassification",
        SIZES | WORDS | {"hidden_dim": 24},
        ("distilbert.transformer.layer.*",),
        (),
    ),
    "bert": (
        "BertForTokenClassification",
        SMALL | {"num_labels": 20},
        ("bert.encoder.layer.*", "bert.encoder.layer.*.attention"),
        (),
    ),
    "llama": ("LlamaForCausalLM", SMALL, ("model.layers.*",), ("model.layers.*.mlp.down_proj",)),
}


@pytest.mark.parametrize("samples", [9, 8])
@pytest.mark.parametrize("kind", TEXT)
def test_text_models(kind, samples):
    name, options, blocks, gated = TEXT[kind]
    model, (ids, mask) = build(name, **options), networks.text(samples, 8)
    labels = torch.arange(samples) % 2 if kind == "distilbert" else (ids % 3).where(mask, -100)
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    if samples == 8 and kind != "distilbert":
        inputs["position_ids"] = torch.arange(8).expand(8, -1)
    layout = Layout(blocks, gated, (), rectified=("pre_classifier",), masks={"": mask})
    ladder = assert_as_hooks_say(model, inputs, labels, layout)
    assert all("embedding table" in reason for reason in ladder.unmeasured.values())


def test_an_encoders_mask_is_not_the_decoders():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    options = {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}
    model = build("T5ForConditionalGeneration", vocab_size=20, **sizes, **options)
    ids, mask = networks.text()
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids % 3}
    blocks, gated = ("*.block.*.layer.*",), ("*.block.*.layer.*.DenseReluDense.wo",)
    layout = Layout(blocks, gated, (), masks={"encoder": mask}, unpaired=("encoder",))
    # T5 divides what its tied readout reads by the root of the width.
    assert_as_hooks_say(model, inputs, ids % 3, layout, logit_scale=16**-0.5)


def test_a_vision_transformer():
    model = build(
        "ViTForImageClassification", **SIZES, intermediate_size=24, image_size=8, patch_size=4
    )
    blocks = tuple(n for n, m in model.named_modules() if type(m).__name__ == "ViTLayer")
    assert_as_hooks_say(model, torch.randn(9, 3, 8, 8), torch.arange(9) % 2, Layout(blocks))


@pytest.mark.parametrize(
    ("experts", "count"), [("eager", 4), ("batched_mm", 4), ("grouped_mm", 4), ("grouped_mm", 2)]
)
def test_a_mixture_of_experts(experts, count):
    options = {"num_key_value_heads": 2, "num_local_experts": count} | SMALL
    options |= {"experts_implementation": experts, "intermediate_size": 16}
    model, (ids, mask) = build("MixtralForCausalLM", **options), networks.text()
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    found = measure(model, inputs, ids % 3)
    layout = Layout(("model.layers.*",), first=(), masks={"": mask})
    layout.skipped = ("model.layers.*.mlp.experts.act_fn",)
    reference = build("MixtralForCausalLM", **options | {"experts_implementation": "eager"})
    reference.load_state_dict(model.state_dict())
    expected = hooks.scalars(reference, inputs, ids % 3, layout, averaged=False)
    for index, layer in enumerate(model.model.layers):
        router = hooks.group_norm(oracle.array(layer.mlp.gate.weight), 0, "middle")
        expected[f"nhl_group_norm/model.layers.{index}.mlp.gate"] = router
    oracle.assert_scalars(found, expected)
    assert any("experts" in name for name in read_ladder(model, inputs).unmeasured)
