from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from torch import nn

from ckptstore import Average
from tests.torch.helpers import assert_same, mean_of, record

FORMS = [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]
LAYERS = {
    "wide": lambda: (nn.Linear(90, 40), torch.zeros(1, 90), 0),
    "square": lambda: (nn.Linear(30, 30), torch.zeros(1, 30), 0),
    "one output": lambda: (nn.Linear(30, 1), torch.zeros(1, 30), 0),
    "one input": lambda: (nn.Linear(1, 30), torch.zeros(1, 1), 0),
    "transposed": lambda: (nn.ConvTranspose2d(8, 8, 3), torch.zeros(1, 8, 3, 3), 1),
    "bfloat16": lambda: (nn.Linear(9, 7).bfloat16(), torch.zeros(1, 9).bfloat16(), 0),
    "complex": lambda: (nn.Linear(9, 7, dtype=torch.cfloat), torch.zeros(1, 9).cfloat(), 0),
}


def trained(form, kind, seed):
    torch.manual_seed(seed)
    layer, x, axis = LAYERS[kind]()
    model = nn.Sequential(form(layer))
    for _ in range(30):
        model(x)
    return model, x, axis


def norm_of(model, x, axis):
    model.eval()(x)
    matrix = model[0].weight.transpose(0, axis).flatten(1).to(torch.cdouble)
    return torch.linalg.matrix_norm(matrix, 2).item()


@pytest.mark.parametrize(
    ("strategy", "form", "kind"),
    [*product(["cs", "median"], FORMS, list(LAYERS)[:-1]), ("cs", FORMS[0], "complex")],
)
def test_a_combined_layer_still_has_a_norm_of_one(store, strategy, form, kind):
    record(store, [trained(form, kind, seed)[0] for seed in range(3)])
    model, x, axis = trained(form, kind, 9)
    store.ensemble(strategy, k=3).load_into(model)
    assert norm_of(model, x, axis) == pytest.approx(1, abs=2e-2 if kind == "bfloat16" else 1e-4)


def test_every_route_gives_the_mean_weight_and_the_same_vectors(store, tmp_path):
    states = [trained(FORMS[0], "wide", seed)[0].state_dict() for seed in range(3)]
    history = record(store, states)
    expected = torch.load(Average(history).save(tmp_path / "mean.pt"))
    weight = "0.parametrizations.weight.original"
    assert torch.equal(expected[weight], mean_of(states)[weight])
    assert_same(torch.load(Average([Average(history)]).save(tmp_path / "nested.pt")), expected)
    with ThreadPoolExecutor(2) as executor:
        path = store.ensemble("swa", k=3, executor=executor).save(tmp_path / "workers.pt")
    assert_same(torch.load(path), expected)
    assert_same(torch.load(store.export(history[0], tmp_path / "one.pt")), states[0])
