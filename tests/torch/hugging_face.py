"""Tiny Hugging Face models and trainers. Importing this skips a module without transformers."""

import pytest
import torch

from ckptstore import Average

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(12, (16, 6), generator=torch.Generator().manual_seed(0))
# The Trainer divides GPT-2's loss by a count that includes the first label, unless it is masked.
LABELS = TOKENS.index_fill(1, torch.tensor(0), -100)
ROWS = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]


def gpt(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 12, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def vit(seed=0):
    """Its tensors have other names in a folder than in memory."""
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 4,
    }
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, image_size=4, patch_size=2)
    )


def trainer(folder, *callbacks, model=None, data=ROWS[:8], tokenizer=None, **options):
    usual = {
        "num_train_epochs": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 2,
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        learning_rate=0.02,
        disable_tqdm=True,
        report_to="none",
        **usual | options,
    )
    return transformers.Trainer(
        model or gpt(),
        arguments,
        transformers.default_data_collator,
        train_dataset=ROWS,
        eval_dataset=data,
        callbacks=list(callbacks),
        processing_class=tokenizer,
    )


def assert_losses_reproduce(history, metric="eval_loss"):
    model = gpt(9).eval()
    validated = [c for c in history if metric in c.metrics]
    assert validated
    for checkpoint in validated:
        Average([checkpoint]).load_into(model)
        loss = model(TOKENS[:8], labels=TOKENS[:8]).loss.item()
        assert checkpoint.metrics[metric] == pytest.approx(loss, rel=1e-5)


def from_folder(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model
