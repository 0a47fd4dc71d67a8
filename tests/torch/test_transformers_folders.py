import json

import numpy as np
import pytest
import torch

from ckptstore import Average, CkptError, formats, models
from ckptstore.blueprint import Blueprint
from ckptstore.formats import huggingface
from ckptstore.formats.base import SavedModel
from tests.torch.helpers import assert_same, mean_of, places, record
from tests.torch.hugging_face import (
    TOKENS,
    assert_losses_reproduce,
    from_folder,
    gpt,
    trainer,
    transformers,
    vit,
)

pytestmark = pytest.mark.filterwarnings("ignore")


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


def test_a_small_model_tied_by_its_file_alone_exports_to_a_folder(store, tmp_path):
    model = gpt()
    model.config.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in" / "pytorch_model.bin")
    store.import_(tmp_path / "in", run="run")
    exported = from_folder(type(model), store.export("run:last", tmp_path / "out"))
    assert_same(exported.state_dict(), model.state_dict())


def test_a_vote_replaces_only_a_vote_in_a_folder_that_was_not_named(store, tmp_path):
    record(store, [gpt(1), gpt(2)])
    vote, earlier = store.ensemble("ce", k=2), store.export("run:last", tmp_path / "better")
    with pytest.raises(CkptError, match="holds something else"):
        vote.save(tmp_path / "better.safetensors")
    assert_same(from_folder(type(gpt()), earlier).state_dict(), gpt(2).state_dict())
    assert vote.save(tmp_path / "vote.pt") == vote.save(tmp_path / "vote.pt") == tmp_path / "vote"


def test_numbered_folders_beside_a_final_model_are_imported(store, tmp_path):
    gpt().save_pretrained(out := tmp_path / "out")
    (out / "2027").mkdir()
    assert store.import_(out, dry_run=True).count("new") == 1
    for epoch in range(3):
        gpt(epoch).save_pretrained(out / f"epoch_{epoch}")
    assert [c["epoch"] for c in store.import_(out).checkpoints] == [1, 2, 3]


def test_a_scripts_secrets_beside_a_model_are_left_out(store, tmp_path, capsys):
    kept = {
        "settings.json": '{"api_key": null, "pad_token": "<pad>"}',
        "labels.json": '{"pass": "PASSED", "secret": 3, "password": 4}',
        "LICENSE.txt": "see https://example.invalid/licence?id=1",
        "vocab.txt": "password: hunter2",
    }
    secret = {"args.json": '{"db": {"password": "hunter2"}}', "command.txt": "x --api-key hunter2"}
    secret |= {"template_run.json": '{"db_password": 12345678}', "url.txt": "https://a/b?sig=c"}
    for step in (1, 2):
        gpt(step).save_pretrained(folder := tmp_path / "in" / f"checkpoint-{step}")
        for name, text in (kept | secret).items():
            (folder / name).write_text(text)
    store.import_(tmp_path / "in")
    assert store.history()[0].blueprint.files.keys() & (kept | secret).keys() == kept.keys()
    assert capsys.readouterr().err.count("args.json") == 1


def test_a_config_loses_its_token_and_further_modules_are_accounted_for(store, tmp_path, capsys):
    gpt().save_pretrained(folder := tmp_path / "in")
    gpt().save_pretrained(folder / "2_Dense")
    settings = {"use_auth_token": "hf_" + "hunter2" * 4, "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    store.import_(folder)
    out = store.export(":last", tmp_path / "out")
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"pad_token": "<pad>"}
    assert (out / "2_Dense" / "config.json").is_file()
    assert "leaving out the weights in 2_Dense" in capsys.readouterr().err
