import subprocess
import sys

SCRIPT = """
import importlib, sys

sys.modules.update(dict.fromkeys(
    "keras tensorflow jax torch lightning pytorch_lightning transformers safetensors "
    "obstore boto3 botocore platformdirs dask distributed pandas matplotlib".split()
))
import numpy as np
import ckptstore
from ckptstore import formats
from ckptstore.blueprint import Blueprint
from ckptstore.cli import main
from ckptstore.formats.base import SavedModel
from ckptstore.models import Capture
from ckptstore.tensors import Arrays

def ckpt(*words):
    assert not main([*words, "--store", "store"], standalone_mode=False), words

def refusal(action):
    try:
        action()
    except ckptstore.CkptError as error:
        return str(error)

store = ckptstore.open("store")
config = {"config.json": b"{}"}
endings = {"keras": ".keras", "torch": ".pt", "lightning": ".ckpt", "transformers": ""}
for framework, ending in endings.items():
    with store.record(framework) as run:
        for value in (1.0, 3.0):
            blueprint = Blueprint(framework, config, {"as_saved": framework == "transformers"})
            run.add(Capture(Arrays({"vars/0": np.full(2, value)}), blueprint))
    ckpt("ensemble", "--run", framework, "--strategy", "swa", "-k", "2", "-o", f"mean{ending}")
    with formats.read(f"mean{ending}") as saved:
        assert saved.weights["vars/0"].tolist() == [2, 2]
ckpt("import", "mean.pt")
ckpt("ls")
ckpt("verify")

def names(package, message):
    return package in message.partition("pip install")[2]

extras = {"keras": "tensorflow", "lightning": "lightning", "transformers": "transformers"}
for module, extra in extras.items():
    assert names(extra, refusal(lambda: importlib.import_module(f"ckptstore.{module}")))
assert names("transformers", refusal(lambda: store.export("transformers:last", "m.pt")))
legacy = SavedModel(Arrays({"w": np.ones(1)}), Blueprint("keras", config, {"layout": "legacy_h5"}))
assert names("tensorflow", refusal(lambda: formats.write("m.keras", legacy)))
"""


def test_without_extras_stores_work_and_each_missing_one_is_named(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True, timeout=120)
