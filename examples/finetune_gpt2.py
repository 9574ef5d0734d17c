"""Fine-tune distilgpt2 on Python's language reference, and watch every block.

It takes a few minutes on a CPU, needs `transformers`, and downloads the model (350 MB, Apache 2.0).
The text is that of Python's `help()`, © Python Software Foundation, under the PSF License.
"""

from functools import partial
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer

from nhl_lightning import NHLMonitor

NAME = "distilbert/distilgpt2"


class FineTuner(L.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def paragraphs() -> list[str]:
    """The prose of the reference: no code, which is indented, and no headings, which are short."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    prose = {" ".join(block.split()) for block in blocks if block[:1].isalpha()}
    return sorted(text for text in prose if len(text) > 100)


def collate(tokenizer: Any, texts: list[str]) -> dict[str, Tensor]:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model: nn.Module, tokenizer: Any, steps: int = 60) -> NHLMonitor:
    L.seed_everything(0)
    texts, held_out = random_split(paragraphs(), [0.9, 0.1])
    batches = partial(DataLoader, batch_size=8, collate_fn=partial(collate, tokenizer))
    monitor = NHLMonitor()
    trainer = L.Trainer(
        max_steps=steps,
        val_check_interval=steps // 2,
        check_val_every_n_epoch=None,
        devices=1,
        callbacks=[monitor],
        logger=TensorBoardLogger("logs", name="finetune_gpt2", default_hp_metric=False),
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(FineTuner(model), batches(texts, shuffle=True), batches(held_out))
    return monitor


if __name__ == "__main__":
    pretrained = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False)
    print(train(pretrained, AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")).summary)
    print("To see the panels: tensorboard --logdir logs")
