"""What must hold wherever the model lives. The CUDA cases are skipped without a GPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptstore import Average
from tests.torch.helpers import Tied, assert_same, loader, mean_of, net, record, samples

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def on_host(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def exported(store, checkpoint, tmp_path):
    return torch.load(store.export(checkpoint, tmp_path / "out.pt"))


def test_every_type_and_layout_comes_back_bit_for_bit(store, device, tmp_path):
    noise = torch.randn(3, 700, 40, 30, device=device)  # several blocks
    state = {
        str(dtype): noise.to(dtype)
        for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.bool)
    } | {
        "channels last": noise.contiguous(memory_format=torch.channels_last),
        "transposed": noise.flatten(1).T,
        "conjugate": torch.complex(noise[0], noise[1]).conj(),
        "offloaded": noise[2].cpu(),
        "scalar": torch.tensor(2**62 + 1, device=device),
        "empty": noise[:0],
    }
    [checkpoint] = record(store, [state])
    found = exported(store, checkpoint, tmp_path)
    assert {name: tensor.dtype for name, tensor in found.items()} == {
        name: tensor.dtype for name, tensor in state.items()
    }
    for name, tensor in state.items():
        wide = tensor.dtype if tensor.element_size() > 1 else torch.float32
        assert torch.equal(found[name].to(wide), tensor.cpu().to(wide)), name


def test_an_average_loads_in_place_and_stays_tied(store, device):
    members = [Tied(value, count).to(device) for count, value in enumerate([1.0, 2.0, 6.0])]
    model = Tied().to(device)
    Average(record(store, members)).load_into(model)
    assert model.head.weight is model.embed.weight and model.head.weight.device.type == device
    assert_same(on_host(model), mean_of([on_host(member) for member in members]))


@needs_gpu
def test_a_checkpoint_waits_for_queued_work_and_takes_no_gpu_memory(store):
    weights = torch.zeros(20_000_000, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    with store.record("run") as run, torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(100_000_000)
            weights += 1
            run.add({"w": weights})
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert [np.unique(c.weights["w"]).tolist() for c in store.history()] == [[1], [2], [3]]


def test_data_on_the_device_is_predicted_scored_and_recalibrated(store, device):
    x, y = (tensor.to(device) for tensor in samples(64))
    members = [net(seed).to(device).eval() for seed in range(3)]
    with store.record("run") as run:
        for member in members:
            run.add(member, metrics={"val_loss": nn.functional.cross_entropy(member(x), y)})

    def build():
        return net().to(device)

    with torch.no_grad():
        mean = torch.stack([member(x).softmax(1) for member in members]).mean(0).cpu()
    found = store.ensemble("ce", k=3, model=build, task="multiclass", outputs="logits").predict(x)
    np.testing.assert_allclose(found, mean, atol=1e-5)

    batches = DataLoader(TensorDataset(x, y), batch_size=10)
    comparison = store.compare(data=batches, model=build, k=3, strategies=["ce"])
    [vote] = [row for row in comparison.results if row.label == "ce -k 3"]
    loss = nn.functional.nll_loss(mean.log(), y.cpu()).item()
    assert vote.validation["log_loss"] == pytest.approx(loss, rel=1e-4)
    assert comparison.notes == ()

    store.ensemble("best", model=build, recalibrate=batches).load_into(model := build())
    torch.testing.assert_close(model[1].running_var, model[0](x).var(0).detach())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_lightning_records_what_it_validates(store, device, precision, tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from ckptstore.lightning import Recorder
    from tests.torch.lit import QUIET, Lit

    seen = []
    witness = pl.callbacks.LambdaCallback(on_validation_end=lambda _, m: seen.append(on_host(m)))
    pl.Trainer(
        max_epochs=3,
        callbacks=[Recorder(store, "lit", save_validation=True), witness],
        precision=precision,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        **QUIET | {"accelerator": device, "devices": 1},
    ).fit(Lit(), loader(32), loader(16, seed=1))
    for checkpoint, state in zip(store.history(), seen, strict=True):
        assert_same(exported(store, checkpoint, tmp_path), state)
    assert store.compare(model=Lit, strategies=["cs"]).notes == ()


@pytest.mark.parametrize("adapted", [False, True])
def test_the_trainers_checkpoints_predict_as_the_model_did(store, device, adapted, tmp_path):
    pytest.importorskip("transformers")
    from ckptstore.transformers import Recorder
    from tests.torch.test_transformers import TOKENS, gpt, trainer

    model = gpt()
    if adapted:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    on_gpu = device == "cuda"
    trainer(tmp_path, Recorder(store, "gpt"), model=model, use_cpu=not on_gpu, fp16=on_gpu).train()
    assert model.device.type == device
    vars(model).pop("forward", None)  # the Trainer's half precision
    logits = model.cpu().eval()(TOKENS).logits.detach()
    found = store.ensemble("swa", k=1).predict({"input_ids": TOKENS})
    np.testing.assert_allclose(found, logits, atol=1e-4)
