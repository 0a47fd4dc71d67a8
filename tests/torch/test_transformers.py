import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.numpy import load_file  # noqa: E402

from ckptstore import Average, CkptError, NotApplicableError, formats, models  # noqa: E402
from ckptstore.blueprint import Blueprint  # noqa: E402
from ckptstore.formats import huggingface  # noqa: E402
from ckptstore.formats.base import SavedModel  # noqa: E402
from ckptstore.transformers import Recorder  # noqa: E402
from tests.torch.helpers import assert_same, mean_of, places, record  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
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


def test_trainer_folders_are_imported_with_their_place_and_metrics(store, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 6}
    trainer(tmp_path / "out", **saving).train()
    store.import_(tmp_path / "out", run="gpt")
    history = store.history("gpt")
    assert places(history) == [(1, 3), (2, 6), (2, 8)]
    assert ["eval_loss" in c.metrics for c in history][:2] == [False, True]
    assert set(history[0].blueprint.files) == {"config.json", "generation_config.json"}
    assert_losses_reproduce(history)


@pytest.mark.parametrize("build", [gpt, vit])
@pytest.mark.parametrize("origin", ["live", "safetensors", "bin"])
def test_every_export_loads_wherever_the_weights_came_from(
    store, tmp_path, monkeypatch, build, origin
):
    members = [build(1), build(2)]
    for step, model in enumerate(members, 1):
        folder = tmp_path / "out" / f"checkpoint-{step}"
        model.save_pretrained(folder, max_shard_size=500 if origin == "safetensors" else "1GB")
        if origin == "bin":
            (folder / "model.safetensors").unlink()
            state = list(model.state_dict().items())
            shards = {f"pytorch_model-0000{n + 1}-of-00002.bin": dict(state[n::2]) for n in (0, 1)}
            for name, shard in shards.items():
                torch.save(shard, folder / name)
            index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
            (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    if origin == "live":
        record(store, members)
    else:
        store.import_(tmp_path / "out", run="run")
    average = Average(store.history("run"))
    expected = mean_of([model.state_dict() for model in members])

    monkeypatch.setattr(huggingface, "SHARD_BYTES", 600)
    model = from_folder(type(members[0]), average.save(tmp_path / "folder"))
    assert len(list((tmp_path / "folder").glob("model-*.safetensors"))) > 1
    assert_same(model.state_dict(), expected)
    assert build is vit or model.lm_head.weight is model.transformer.wte.weight
    average.load_into(model := build(3))
    assert_same(model.state_dict(), expected)
    (model := build(4)).load_state_dict(torch.load(average.save(tmp_path / "m.pt")))
    assert_same(model.state_dict(), expected)


def test_bfloat16_stays_bfloat16_in_a_folder(store, tmp_path):
    members = [gpt(1).bfloat16(), gpt(2).bfloat16()]
    average = Average(record(store, members))
    model = from_folder(transformers.AutoModelForCausalLM, average.save(tmp_path / "folder"))
    assert_same(model.state_dict(), mean_of([member.state_dict() for member in members]))
    assert "lm_head.weight" not in (tmp_path / "folder/model.safetensors").read_text("latin1")
    np.testing.assert_allclose(average.predict(TOKENS), model(TOKENS).logits.float().detach())


def test_a_missing_shard_is_an_error(tmp_path):
    gpt().save_pretrained(tmp_path, max_shard_size=500)
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(CkptError, match="missing: model-00002"), formats.read(tmp_path):
        pass


def test_an_export_writes_only_inside_its_folder(tmp_path):
    saved = SavedModel(models.capture(gpt()).weights, Blueprint("transformers", {"../x": b""}))
    with pytest.raises(CkptError, match="outside its folder"):
        formats.write(tmp_path / "folder", saved)
    assert not list(tmp_path.iterdir())


def adapted(model, value=None, **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 1, "lora_alpha": 1} | options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (
                torch.randn_like(parameter) if value is None else torch.full_like(parameter, value)
            )
    return model


def test_lora_factors_of_one_and_three_mean_five(store):
    def build(value):
        base = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(base[0].weight)
        return adapted(base, value, target_modules=["0"])

    Average(record(store, [build(1.0), build(3.0)])).load_into(model := build(7.0))
    assert model(torch.ones(1, 1)).item() == 5
    states = [build(1.0).state_dict(), build(3.0).state_dict()]
    with pytest.raises(NotApplicableError, match="LoRA"):
        Average(record(store, states, "states")).check()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (gpt, {"target_modules": ["c_attn", "wpe"], "use_rslora": True}),
        (vit, {"target_modules": ["projection", "q_proj"], "modules_to_save": ["classifier"]}),
    ],
)
def test_an_average_of_lora_models_is_that_of_their_merged_weights(store, tmp_path, build, options):
    members = [adapted(build(seed), r=2, lora_alpha=3, **options) for seed in (1, 2)]
    average = Average(record(store, members))
    expected = mean_of([member.merge_and_unload().state_dict() for member in members])
    model = from_folder(type(build()), average.save(tmp_path / "folder"))
    torch.testing.assert_close(dict(model.state_dict()), expected)
    average.load_into(model := build(3))
    torch.testing.assert_close(dict(model.state_dict()), expected)
    model = adapted(build(4), r=2, lora_alpha=3, **options)
    model.load_state_dict(torch.load(average.save(tmp_path / "m.pt")))
    torch.testing.assert_close(dict(model.merge_and_unload().state_dict()), expected)


def test_lora_training_reproduces_its_losses(store, tmp_path):
    model = adapted(gpt(), target_modules=["c_attn"])
    trainer(tmp_path, Recorder(store, "gpt"), model=model, label_names=["labels"]).train()
    assert_losses_reproduce(store.history("gpt"))


def test_adapters_that_cannot_be_folded_are_kept_and_not_averaged(store, tmp_path):
    peft = pytest.importorskip("peft")
    members = [adapted(gpt(), value, target_modules=["c_attn"], use_dora=True) for value in (1, 3)]
    for step, model in enumerate(members, 1):
        model.save_pretrained(tmp_path / "out" / f"checkpoint-{step}")
    record(store, members, "live")
    store.import_(tmp_path / "out", run="imported")
    for name in ("live", "imported"):
        with pytest.raises(NotApplicableError, match="LoRA"):
            Average(store.history(name)).check()
        model = adapted(gpt(), 7, target_modules=["c_attn"], use_dora=True)
        Average(store.history(name)[:1]).load_into(model)
        assert_same(model.state_dict(), members[0].state_dict())
    folder = Average(store.history("imported")[1:]).save(tmp_path / "adapter")
    assert_same(peft.PeftModel.from_pretrained(gpt(), folder).state_dict(), members[1].state_dict())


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


def test_distilgpt2_from_ckpt_record_to_from_pretrained(ckpt, store, tmp_path):
    from huggingface_hub import snapshot_download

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
