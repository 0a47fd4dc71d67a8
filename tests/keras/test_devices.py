"""TensorFlow variables are recorded wherever they live. Logical processors stand in for GPUs."""

import os
import subprocess
import sys

import numpy as np

SCRIPT = """
import sys
import tensorflow as tf

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras
import numpy as np
import ckptstore

places = [tf.device("CPU:1"), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()]
places += [tf.device("CPU:0"), tf.device("CPU:1")]
model = keras.Layer()
for number, (place, dtype) in enumerate(zip(places, ["float32", "float32", "int32", "float16"])):
    with place:
        model.add_weight((number + 1,), keras.initializers.Constant(number), dtype, trainable=False)
model.built = True
assert len({variable.value.device for variable in model.weights}) == 2
with ckptstore.open(sys.argv[1]).record("run") as run:
    run.add(model)
"""


def test_variables_of_several_devices_and_kinds_keep_their_names(store):
    command = [sys.executable, "-c", SCRIPT, store.location]
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [checkpoint] = store.history("run")
    for number, dtype in enumerate(["float32", "float32", "int32", "float16"]):
        expected = np.full(number + 1, number, dtype)
        np.testing.assert_array_equal(checkpoint.weights[f"vars/{number}"], expected, strict=True)
