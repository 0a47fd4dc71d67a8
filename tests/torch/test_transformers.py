import copy
import socket
import subprocess
import sys

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")

from safetensors.numpy import load_file  # noqa: E402

from ckptstore import Average, CkptError, StorageError  # noqa: E402
from ckptstore.transformers import Recorder  # noqa: E402
from tests.torch.helpers import fail_to_open, places, record  # noqa: E402
from tests.torch.hugging_face import (  # noqa: E402
    ROWS,
    TOKENS,
    assert_losses_reproduce,
    from_folder,
    gpt,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_epoch_with_its_metrics_rate_and_directions(store, tmp_path):
    options = {"metric_for_best_model": "loss", "eval_on_start": True}
    hf = trainer(tmp_path, Recorder(store, "gpt"), **options)
    hf.train()
    hf.evaluate()
    history = store.history("gpt")
    assert places(history) == [(1, 4), (2, 8)]
    assert [c.learning_rate for c in history] == [0.02, 0.01]
    assert all(set(c.metrics) == {"loss", "grad_norm", "eval_loss"} for c in history)
    assert history[0].directions == {"eval_loss": "min"}
    assert_losses_reproduce(history)


@pytest.mark.parametrize(
    ("every", "options", "validated", "others"),
    [
        (3, {}, [4, 8], [3, 6]),
        (None, {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 8}, [4, 8], []),
        (None, {"save_strategy": "steps", "save_steps": 2}, [4, 8], [2, 6]),
        (None, {"save_strategy": "epoch", "load_best_model_at_end": True}, [4, 8], []),
    ],
)
def test_only_evaluated_weights_have_evaluation_metrics(
    store, tmp_path, every, options, validated, others
):
    trainer(tmp_path, Recorder(store, "gpt", every=every), **options).train()
    history = store.history("gpt")
    assert [c.step for c in history if "eval_loss" in c.metrics] == validated
    assert [c.step for c in history if "eval_loss" not in c.metrics] == others
    assert_losses_reproduce(history)


def test_several_evaluation_sets_share_a_checkpoint(store, tmp_path):
    trainer(tmp_path, Recorder(store, "gpt"), data={"a": ROWS[:8], "b": ROWS[8:]}).train()
    history = store.history("gpt")
    assert all({"eval_a_loss", "eval_b_loss"} <= set(c.metrics) for c in history)
    assert_losses_reproduce(history, "eval_a_loss")


def test_a_crash_a_resume_and_a_second_call(store, tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                raise ZeroDivisionError

    saving = {"save_strategy": "steps", "save_steps": 3}
    with store.autorecord("gpt"):
        with pytest.raises(ZeroDivisionError):
            trainer(tmp_path, Crash(), **saving).train()
        assert places(store.history("gpt")) == [(1, 3), (1, 4), (2, 6)]
        again = trainer(tmp_path, **saving)
        again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
        trainer(tmp_path, model=again.model, num_train_epochs=1).train()
    assert not any(isinstance(c, Recorder) for c in again.callback_handler.callbacks)
    assert len(store.runs()) == 1
    history = store.history("gpt")
    assert places(history) == [(1, 3), (1, 4), (2, 6), (2, 8), (3, 12)]
    assert [c.cycle for c in history] == [1, 1, 1, 1, 2]


def test_a_language_model_is_rebuilt_and_scored_on_the_next_token(store, tmp_path):
    hf = trainer(tmp_path, Recorder(store, "gpt", save_validation=True))
    hf.train()
    found = Average(store.history("gpt")[-1:]).predict({"input_ids": TOKENS})
    logits = hf.model.eval()(TOKENS).logits.detach()
    np.testing.assert_allclose(found, logits, atol=1e-5)
    baseline = store.compare("gpt").baseline
    best = store.history("gpt").best(1)[0].metrics["eval_loss"]
    assert baseline.validation["log_loss"] == pytest.approx(best, rel=1e-5)


def test_a_class_that_transformers_lacks_needs_a_factory(store):
    class Custom(transformers.GPT2LMHeadModel):
        pass

    history = record(store, [Custom(gpt().config)])
    with pytest.raises(CkptError, match=r"no Custom of its own.*--model"):
        Average(history).predict(TOKENS)


TWO_PROCESSES = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=12, n_positions=6, n_embd=8, n_layer=1, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.arange(96).reshape(16, 6) % 12]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=2, eval_strategy="epoch",
    use_cpu=True, ddp_backend="gloo", report_to="none",
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
"""


def test_ckpt_record_stores_each_checkpoint_of_two_processes_once(ckpt, store, tmp_path, loopback):
    (tmp_path / "pair.py").write_text(TWO_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "ckptstore", "record", "--", sys.executable]
    command += ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "pair.py"]
    subprocess.run(command, check=True, timeout=600)
    assert [run.name for run in store.runs()] == ["pair"]
    history = store.history("pair")
    assert places(history) == [(1, 2), (2, 4)]
    for name, array in load_file("out/checkpoint-4/model.safetensors").items():
        assert np.array_equal(history[-1].weights[name], array)


def test_a_sharded_model_is_refused_before_training(store, tmp_path):
    hf = trainer(tmp_path, Recorder(store))
    hf.model.lm_head.weight.ds_id = 0  # how DeepSpeed marks a parameter that it has split
    with pytest.raises(CkptError, match=r"ZeRO-3.*ckpt import"):
        hf.train()
    assert hf.state.global_step == 0


FINE_TUNE = """
from transformers import (AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling,
                          Trainer, TrainingArguments)

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
rows = [tokenizer(text) for text in ("Keep every checkpoint.", "Then average them.", "It helps.")]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=1, max_steps=3, optim="sgd", learning_rate=0.01,
    eval_strategy="steps", eval_steps=1, save_steps=1, save_only_model=True, report_to="none",
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
Trainer(model, arguments, collator, train_dataset=rows, eval_dataset=rows).train()
"""


def test_distilgpt2_from_ckpt_record_to_from_pretrained(ckpt, store, tmp_path, monkeypatch):
    from huggingface_hub import constants, snapshot_download

    # The hub's client overflows on a timeout of years, which a mirror's settings may give.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 300))
    try:
        snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {type(error).__name__}")
    (tmp_path / "tune.py").write_text(FINE_TUNE)
    command = [sys.executable, "-m", "ckptstore", "record", "--", sys.executable, "tune.py"]
    subprocess.run(command, check=True, timeout=900)
    assert [c.step for c in store.history("tune")] == [1, 2, 3]
    ckpt("ensemble", "--strategy", "cs", "-k", 3, "-o", "better")

    model = from_folder(transformers.AutoModelForCausalLM, "better")
    found = model.state_dict()
    saved = [load_file(f"out/checkpoint-{step}/model.safetensors") for step in (1, 2, 3)]
    assert set(found) == {*saved[0], "lm_head.weight"}
    assert not np.array_equal(
        saved[0]["transformer.wte.weight"], saved[2]["transformer.wte.weight"]
    )
    for name in saved[0]:
        mean = sum(state[name].astype(np.float64) for state in saved) / 3
        assert np.array_equal(found[name].numpy(), mean.astype(np.float32)), name
    assert model.lm_head.weight is model.transformer.wte.weight
    assert transformers.AutoTokenizer.from_pretrained("better")("It helps.").input_ids == [
        1026,
        5419,
        13,
    ]


def test_folds_of_a_hugging_face_data_set_are_not_one_pool(store, tmp_path):
    for name, rows in {"a": ROWS[:4], "b": ROWS[4:8], "c": ROWS[3::-1]}.items():
        trainer(tmp_path, Recorder(store, run=name), data=rows, num_train_epochs=1).train()
    assert store.history("a", "c").one_pool and not store.history("a", "b").one_pool


def test_a_score_on_the_training_set_does_not_make_it_the_validation_data(store, tmp_path):
    class ScoreTraining(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            before = copy.copy(control)
            hf.evaluate(hf.train_dataset, metric_key_prefix="train")
            return before

    hf = trainer(tmp_path, ScoreTraining(), Recorder(store, "gpt", save_validation=True))
    hf.train()
    assert {len(array) for array in store.checkpoint("gpt:last").validation.values()} == {8}
    assert_losses_reproduce(store.history("gpt"))


def test_a_store_that_fails_as_training_starts_is_tried_again(store, tmp_path, monkeypatch):
    hf = trainer(tmp_path, Recorder(store, "gpt"))
    fail_to_open(monkeypatch, 2)
    with pytest.raises(StorageError, match="the disk is full"):
        hf.train()
    assert places(store.history("gpt")) == [(2, 8)]
    assert_losses_reproduce(store.history("gpt"))
