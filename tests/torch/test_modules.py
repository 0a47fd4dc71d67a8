import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ckptstore import Average, CkptError, NotApplicableError, formats, models
from ckptstore.blocks import Slice
from ckptstore.models.torch.live import Live
from tests.torch.helpers import Tied, assert_same, mean_of, net, record, samples


def test_capture_shares_memory_and_keeps_its_blueprint():
    model = net()
    weights, blueprint = models.capture(model)
    with torch.no_grad():
        model[0].weight.fill_(7)
    assert (weights["0.weight"] == 7).all()
    assert list(weights) == list(model.state_dict())
    assert models.capture(model).blueprint is blueprint


@pytest.mark.parametrize("ending", [".pt", ".ckpt", ".safetensors", ".npz"])
def test_ties_integers_and_bfloat16_survive_averaging_and_export(store, tmp_path, ending):
    history = record(store, [Tied(1.0, 10), Tied(3.0, 21)])
    assert history[0].weights.aliases == {"head.weight": "embed.weight"}
    assert history[0].nbytes == 15 * 4 + 2 * 2 + 3 * 8
    path, model = Average(history).save(tmp_path / f"m{ending}"), Tied()
    if ending == ".safetensors":
        model.load_state_dict(pytest.importorskip("safetensors.torch").load_file(path))
    elif ending == ".npz":
        with formats.read(path) as saved:
            models.load_into(model, saved.weights, saved.blueprint)
    else:
        state = torch.load(path, weights_only=True)
        state = state["state_dict"] if ending == ".ckpt" else state
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
        assert state["narrow"].dtype == torch.bfloat16
        model.load_state_dict(state)
    assert_same(model.state_dict(), Tied(2.0, 21).state_dict())
    assert model.head.weight is model.embed.weight


def test_wrappers_leave_no_prefix_and_take_weights(store):
    plain, other = net(1), net(2)
    wrapped = torch.compile(nn.DataParallel(other))
    history = record(store, [plain, wrapped, wrapped.state_dict()])
    assert all(list(c.weights) == list(plain.state_dict()) for c in history)
    target = net(3)
    target[0] = torch.compile(target[0])
    Average(history[:2]).load_into(nn.DataParallel(target))
    target[0] = target[0]._orig_mod
    assert_same(target.state_dict(), mean_of([plain.state_dict(), other.state_dict()]))


class Distant:
    """Like a tensor on another device, it gives its values only by rows."""

    def __init__(self, tensor):
        self.tensor, self.shape, self.dtype, self.device = (
            tensor,
            tensor.shape,
            tensor.dtype,
            tensor.device,
        )

    def __getitem__(self, rows):
        return self.tensor[rows]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_any_slice_of_a_fetched_tensor_is_right(shape, data):
    tensor = (
        torch.arange(np.prod(shape))
        .bfloat16()
        .reshape(shape[::-1])
        .permute(*range(len(shape))[::-1])
    )
    start = data.draw(st.integers(0, tensor.numel()))
    stop = data.draw(st.integers(start, tensor.numel()))
    live = Live({"far": Distant(tensor), "near": tensor})
    found = live.read([Slice("far", start, stop), Slice("near", start, stop)])
    assert found.astype(float).tolist() == tensor.reshape(-1)[start:stop].tolist() * 2


def untied():
    model = Tied()
    model.head.weight = nn.Parameter(torch.ones(5, 3))
    return model


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (net, lambda: net(1)[:1], r"it has no 1\.bias"),
        (lambda: net()[:1], lambda: net(1), r"they lack 1\.weight"),
        (net, lambda: nn.Sequential(*net(1)[:4], nn.Linear(6, 2)), r"float32\[2, 6\], and theirs"),
        (untied, lambda: Tied(5.0), "ties 'head.weight' to 'embed.weight'"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(source, target, message):
    model = target()
    with pytest.raises(CkptError, match=message):
        models.load_into(model, *models.capture(source()))
    assert_same(model.state_dict(), target().state_dict())


def test_a_lazy_module_takes_its_shape_from_the_weights():
    source, target = nn.Linear(4, 2), nn.LazyLinear(2)
    with pytest.raises(CkptError, match="no shape yet"):
        models.capture(target)
    models.load_into(target, *models.capture(source))
    assert_same(target.state_dict(), source.state_dict())


class Stateful(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_extra_state_comes_back(store, tmp_path):
    def extra(value):
        return {"calls": 3, "kind": (torch.int8, b"\xff", None), 7: {1}, "t": torch.tensor([value])}

    average = Average(record(store, [Stateful(extra(1.0)), Stateful(extra(3.0))]))
    loaded, exported = Stateful(), Stateful()
    average.load_into(loaded)
    exported.load_state_dict(torch.load(average.save(tmp_path / "m.pt"), weights_only=True))
    assert loaded.extra == exported.extra == extra(2.0)


def test_an_object_in_extra_state_is_announced_and_left_alone(store, tmp_path, capsys):
    average, own = Average(record(store, [Stateful(object())])), object()
    average.load_into(target := Stateful(own))
    assert target.extra is own
    average.save(tmp_path / "m.pt")
    assert "were not stored (_extra_state)" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_quantized_models_are_kept_and_not_averaged(store, tmp_path):
    def quantized(seed):
        spec = {
            "0": torch.ao.quantization.per_channel_dynamic_qconfig,
            "4": torch.ao.quantization.default_dynamic_qconfig,
        }
        return torch.ao.quantization.quantize_dynamic(net(seed).eval(), spec)

    history, x = record(store, [quantized(0), quantized(1)]), samples(5)[0]
    with pytest.raises(NotApplicableError, match="quantized"):
        Average(history).check()
    torch.save(quantized(0).state_dict(), tmp_path / "theirs.pt")
    with formats.read(tmp_path / "theirs.pt") as saved:
        assert saved.weights.fingerprint() == history[0].fingerprint
        assert saved.blueprint.facts["quantized"] == history[0].blueprint.facts["quantized"]
    loaded, exported = quantized(2), quantized(3)
    Average(history[:1]).load_into(loaded)
    exported.load_state_dict(torch.load(Average(history[:1]).save(tmp_path / "m.pt")))
    assert torch.equal(loaded(x), quantized(0)(x))
    assert torch.equal(exported(x), quantized(0)(x))


def test_packed_weights_are_marked_with_their_scales():
    packed = torch.zeros(2, 1, dtype=torch.uint8)
    state = {"a.weight": packed, "a.weight.absmax": torch.ones(1), "a.bias": torch.ones(2)}
    state |= {"b.weight": torch.ones(2).to(torch.float8_e4m3fn), "c.mask": packed.clone()}
    assert models.capture(state).blueprint.facts["quantized"] == ["a.weight", "a.weight.absmax"]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta device"),
        (torch.zeros(2, dtype=torch.uint8).view(torch.bits8), "cannot be stored"),
    ],
    ids=["sparse", "meta", "bits"],
)
def test_tensors_without_plain_values_are_refused_by_name(tensor, message):
    with pytest.raises(CkptError, match=f"'w'.*{message}"):
        models.capture({"w": tensor})


def test_predictions_are_the_models_own_in_evaluation_mode(store):
    members, x = [net(1), net(2)], samples(20)[0]
    record(store, members)
    reference = net()
    reference.load_state_dict(mean_of([m.state_dict() for m in members]))
    found = store.ensemble("cs", k=2, model=net).predict(x.double().numpy())
    np.testing.assert_allclose(found, reference.eval()(x).detach(), atol=1e-6)
    vote = store.ensemble("ce", k=2, model=net, task="multiclass").predict(x)
    expected = sum(m.eval()(x).softmax(1) for m in members).detach() / 2
    np.testing.assert_allclose(vote, expected, atol=1e-6)
    with pytest.raises(CkptError, match="--model"):
        store.ensemble("cs", k=2).predict(x)
    with pytest.raises(CkptError, match=r"does not take inputs of float32\[\d+, 3\]"):
        store.ensemble("cs", k=2, model=net).predict(x[:, :3])


def test_several_inputs_and_outputs():
    class Pair(nn.Linear):
        def forward(self, a: OnlyForTypeCheckers, b):  # noqa: F821
            return {"sum": super().forward(a.add_(b)), "b": b.bfloat16()}

    runner = models.runner(models.capture(model := Pair(2, 1)).blueprint, lambda: model)
    a, b = np.ones((3, 2), "f"), np.full((3, 2), 2, "f")
    for x in ([a, b], {"b": b, "a": a}):
        found = runner.predict([x])[0]
        np.testing.assert_allclose(
            found["sum"], (3 * model.weight.sum() + model.bias).item(), atol=1e-6
        )
        assert found["b"].dtype == np.float32
    assert (a == 1).all()


def test_batchnorm_is_averaged_or_recalibrated(store):
    def norm(mean=0.0):
        layer = nn.BatchNorm1d(1)
        layer.running_mean.fill_(mean)
        return layer

    record(store, [norm(2.0), norm(4.0)])
    assert store.ensemble("cs", k=2).weights["running_mean"] == 3
    x = np.array([[9], [11], [19], [21]], "f")
    weights = store.ensemble("cs", k=2, model=norm, recalibrate=x, batch_size=2).weights
    assert weights["running_mean"] == 15
    assert weights["running_var"] == pytest.approx(x.var(ddof=1))


def test_recalibration_is_exact_and_leaves_frozen_layers():
    model = nn.Sequential(
        nn.BatchNorm2d(2).eval(), nn.Dropout(0.5), nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)
    )
    x = torch.randn(7, 2, 3, 3) + 1000
    before = {name: value.clone() for name, value in model.state_dict().items()}
    runner = models.runner(models.capture(model).blueprint, lambda: model)
    found = runner.recalibrate(part.numpy() for part in x.split([4, 2, 1]))
    seen = model[2](model[0](x)).detach().double().numpy()
    assert set(found) == {"3.running_mean", "3.running_var"}
    np.testing.assert_allclose(found["3.running_mean"], seen.mean((0, 2, 3)), rtol=1e-5)
    np.testing.assert_allclose(found["3.running_var"], seen.var((0, 2, 3), ddof=1), rtol=1e-3)
    assert_same(model.state_dict(), before)
    assert [layer.training for layer in model] == [False, True, True, True]


DISTRIBUTED = """
import sys, torch, ckptstore, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with ckptstore.open(f"{folder}/store").record("ddp") as run:
    for epoch in (1, 2, 3):
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        run.add(model, epoch=epoch)
torch.save(model.module.state_dict(), f"{folder}/{rank}.pt")

sharded = fully_shard(torch.nn.Linear(4, 2), mesh=init_device_mesh("cpu", (2,)))
for what in (sharded, sharded.state_dict()):
    try:
        ckptstore.models.capture(what)
    except ckptstore.CkptError as error:
        print(error)
dist.destroy_process_group()
"""


def test_two_processes_store_each_checkpoint_once_and_refuse_shards(store, tmp_path, loopback):
    command = [sys.executable, "-c", DISTRIBUTED]
    ranks = [
        subprocess.Popen([*command, r, tmp_path], stdout=subprocess.PIPE, text=True) for r in "01"
    ]
    try:
        said = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert all(text.count("sharded by FSDP") == 2 for text in said)
    assert len(store.runs()) == 1
    history = store.history("ddp")
    assert [c.epoch for c in history] == [1, 2, 3]
    assert_same(
        {n: torch.tensor(a) for n, a in history[-1].weights.items()}, torch.load(tmp_path / "1.pt")
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_recorded_buffer_can_still_grow(store, dtype):
    model = net()
    model.register_buffer("bank", torch.ones(1, dtype=dtype))
    with store.record() as run:
        run.add(model)
        model.bank.resize_(1000).fill_(0)
        run.add(model)
    assert [c.weights["bank"].tolist() for c in store.history()] == [[1], [0] * 1000]


def test_a_conjugate_is_not_tied_to_its_source(store):
    def build(basis):
        model = nn.Module()
        model.register_buffer("forth", basis)
        model.register_buffer("back", basis.conj())
        return model

    [checkpoint] = history = record(store, [build(torch.tensor([1 + 2j]))])
    assert checkpoint.weights["back"] == 1 - 2j
    Average(history).load_into(model := build(torch.tensor([0j])))
    assert (model.forth.item(), model.back.item()) == (1 + 2j, 1 - 2j)


def test_extra_states_that_are_equal_keep_their_types(store):
    class Top(nn.Linear):
        def __init__(self, top):
            super().__init__(1, 1)
            self.top = top

        def get_extra_state(self):
            return {"top": self.top}

        def set_extra_state(self, state):
            self.top = state["top"]

    for top in (1, 1.0, True):
        Average(record(store, [Top(top)])).load_into(model := Top(None))
        assert type(model.top) is type(top)


def test_a_dict_of_modules_is_recorded_as_a_module_dict_would_be(store):
    whole = nn.ModuleDict({"encoder": net(1), "head": Tied(2.0)})
    whole.scale = nn.Parameter(torch.ones(1))
    [checkpoint] = record(store, [dict(whole.items()) | {"scale": whole.scale}])
    twin = nn.ModuleDict({"encoder": net(2), "head": Tied()})
    twin.scale = nn.Parameter(torch.zeros(1))
    Average([checkpoint]).load_into(twin)
    assert_same(twin.state_dict(), whole.state_dict())
    with pytest.raises(CkptError, match="'nets' holds modules"):
        models.capture({"nets": [net()], "scale": whole.scale})


def test_batchnorm_inside_a_wrapper_that_hides_its_name_is_recalibrated(store):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def build():
        return nn.Sequential(checkpoint_wrapper(net()))

    record(store, [build()])
    x, _ = samples(32)
    found = store.ensemble("best", model=build, recalibrate=x).weights["0.1.running_mean"]
    np.testing.assert_allclose(found, net()[0](x).mean(0).detach(), atol=1e-6)


def test_a_model_in_place_of_its_factory_is_refused(store):
    record(store, [net()])
    with pytest.raises(CkptError, match="function that builds"):
        store.ensemble("best", model=net()).predict(samples(4)[0])
