"""Checkpoints with the tensor shapes and types of real models, and random values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Model:
    title: str
    dtype: type
    shapes: list[Shape]

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.title}, {self.nbytes / 1e6:,.0f} MB"

    def checkpoints(self, count: int) -> Iterator[dict[str, np.ndarray]]:
        """Each is a window on one pool of noise, so they all differ and cost nothing to make."""
        sizes = [math.prod(shape) for shape in self.shapes]
        noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) / 50
        pool = np.resize(noise.astype(self.dtype), sum(sizes) + 16 * count)
        for number in range(count):
            parts = np.split(pool[16 * number :], np.cumsum(sizes))
            yield {f"t{n}": parts[n].reshape(shape) for n, shape in enumerate(self.shapes)}


def _resnet50() -> list[Shape]:
    def convolution(size: int, inputs: int, outputs: int) -> list[Shape]:
        return [(size, size, inputs, outputs), *[(outputs,)] * 5]

    shapes, inputs = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(1, inputs, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, inputs, width) + convolution(3, width, width)
            shapes += convolution(1, width, inputs := 4 * width)
    return [*shapes, (2048, 1000), (1000,)]


def _transformer(words: int, places: int, width: int, layers: int) -> list[Shape]:
    block = [(width, 3 * width), (3 * width,), (width, width), (width, 4 * width), (4 * width,)]
    block += [(4 * width, width), *[(width,)] * 6]
    return [(words, width), (places, width), *block * layers, (width,), (width,)]


def _unet(widths: list[int]) -> list[Shape]:
    shapes: list[Shape] = []
    for inputs, width in pairwise([4, *widths, *widths[::-1]]):
        for before in (inputs, width, width):
            shapes += [(width, before, 3, 3), (width, 640), *[(width,)] * 3]
    return shapes


_CIFAR = [(3, 3, 3, 64), (64,), (3, 3, 64, 128), (128,), (3, 3, 128, 256), (256,)]
_CIFAR += [(4096, 512), (512,), (512, 10), (10,)]
_SMOL = [(576, 576), (192, 576), (576,)] * 2 + [(1536, 576), (1536, 576), (576, 1536)]

MODELS = {
    "cifar": Model("CIFAR-10 network", np.float32, _CIFAR),
    "resnet": Model("ResNet-50", np.float32, _resnet50()),
    "gpt2": Model("GPT-2", np.float32, _transformer(50257, 1024, 768, 12)),
    "smollm": Model(
        "SmolLM2-135M bfloat16", ml_dtypes.bfloat16, [(49152, 576), *_SMOL * 30, (576,)]
    ),
    "half": Model("BERT-base float16", np.float16, _transformer(30522, 512, 768, 12)),
    "tiny": Model("5,000 tiny tensors", np.float32, [(16, 16)] * 5000),
    "huge": Model("one tensor", np.float32, [(500_000, 1000)]),
    "recommender": Model("recommender", np.float32, [(9973 * n, 37) for n in range(1, 20)]),
    # Kept out of all tuning, to show whether the tuning carries over.
    "untuned": Model("U-Net (not tuned on)", np.float32, _unet([168, 336, 504, 672])),
}
