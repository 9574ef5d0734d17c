"""The verdicts on pretrained models. Run `python -m benchmarks.verdicts.pretrained`.

It downloads distilgpt2 and DistilBERT, and takes some minutes. The text is that of Python's
`help()`, © Python Software Foundation, under the PSF License.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from nhl_lightning import NHLWarning, Tracker

TOKENS, BATCH, STEPS = 16, 8, 40
#: The model, its inputs by keyword, the labels that it takes, and the targets of its rows.
Task = tuple[nn.Module, dict[str, Tensor], Tensor, Tensor]


def passages(name: str) -> tuple[Tensor, list[str]]:
    """Distinct runs of tokens, shuffled."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    text = " ".join(dict.fromkeys(" ".join(topics.values()).split("\n\n")))
    ids = torch.tensor(tokenizer(" ".join(text.split()), add_special_tokens=False).input_ids)
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS).unique(dim=0)
    rows = rows[torch.randperm(len(rows))]
    return rows, tokenizer.batch_decode(rows)


def language_model(name: str = "distilbert/distilgpt2") -> Task:
    ids, _ = passages(name)
    following = torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], -100)], 1)
    model = AutoModelForCausalLM.from_pretrained(name, use_kernels=False, use_cache=False)
    return model, {"input_ids": ids}, ids, following


def classifier(name: str = "distilbert/distilbert-base-uncased") -> Task:
    """Does a passage speak of a class or an object?"""
    ids, texts = passages(name)
    labels = torch.tensor([bool(re.search("class|object", text)) for text in texts]).long()
    model = AutoModelForSequenceClassification.from_pretrained(name, use_kernels=False)
    return model, {"input_ids": ids}, labels, labels


def fine_tune(make: Callable[[], Task], rate: float) -> None:
    torch.manual_seed(0)
    model, inputs, labels, targets = make()

    def rows(chosen: Any) -> dict[str, Tensor]:
        return {key: values[chosen] for key, values in inputs.items()}

    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    probe, new = slice(128 if targets.ndim == 1 else 32), slice(-256, None)
    held_out = rows(new), targets[new]
    tracker = Tracker(model, rows(probe), targets[probe], held_out=held_out, optimizer=optimizer)
    for batch in torch.arange(STEPS * BATCH).split(BATCH):
        optimizer.zero_grad()
        model(**rows(batch), labels=labels[batch]).loss.backward()
        optimizer.step()
    tracker.measure(STEPS)
    ends = zip(*tracker.history.curves("participation_ratio").values(), strict=True)
    print(f"{make.__name__} at {rate:g}: {dict(Counter(tracker.verdicts.values()))}")
    print("Least participation ratio:", " → ".join(f"{min(end):.2f}" for end in ends))
    print(
        f"Notices: {[notice.kind for notice in tracker.notices]}\n{tracker.diagnosis}\n", flush=True
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", NHLWarning)
    for task in (language_model, classifier):
        for learning_rate in (5e-5, 5e-3):
            fine_tune(task, learning_rate)
