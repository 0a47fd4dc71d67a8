import pytest
import torch

pytest.importorskip("transformers")

from ckptstore import Average, NotApplicableError
from ckptstore.transformers import Recorder
from tests.torch.helpers import assert_same, mean_of, record
from tests.torch.hugging_face import TOKENS, assert_losses_reproduce, from_folder, gpt, trainer, vit

pytestmark = pytest.mark.filterwarnings("ignore")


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


@pytest.mark.parametrize("method", ["LoHaConfig", "LoKrConfig", "VeraConfig"])
def test_other_products_of_factors_are_not_averaged(store, method):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(r=2, target_modules=["0"])
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(16, 16)), config)
    with store.record() as run:
        for _ in range(2):
            for parameter in model.parameters():
                parameter.data += parameter.requires_grad
            run.add(model)
    with pytest.raises(NotApplicableError, match="factors"):
        store.ensemble("swa", k=2)


def test_tied_embeddings_that_peft_trains_apart_predict(store):
    model = adapted(gpt(), target_modules=["c_attn"], modules_to_save=["lm_head", "wte"]).eval()
    model.lm_head.modules_to_save.default.weight.data *= 2
    found = Average(record(store, [model])).predict(TOKENS)
    torch.testing.assert_close(torch.tensor(found), model(TOKENS).logits)
