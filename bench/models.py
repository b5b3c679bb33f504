"""Safetensors files to time, such as one with GPT-2's names and shapes, made with no download."""

import json
import math
import os
import random
import struct
from array import array
from pathlib import Path

LAYERS, WIDTH, TOKENS, POSITIONS = 12, 768, 50257, 1024
PERIOD = 262139  # of the made-up values; a prime, so that a block in the wrong place shows


Shapes = dict[str, list[int]]


def gpt2_parameters() -> Shapes:
    layer = {
        "ln_1": [WIDTH],
        "attn.c_attn": [WIDTH, 3 * WIDTH],
        "attn.c_proj": [WIDTH, WIDTH],
        "ln_2": [WIDTH],
        "mlp.c_fc": [WIDTH, 4 * WIDTH],
        "mlp.c_proj": [4 * WIDTH, WIDTH],
    }
    modules = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    found = {"wte.weight": [TOKENS, WIDTH], "wpe.weight": [POSITIONS, WIDTH]}
    for name, shape in (modules | {"ln_f": [WIDTH]}).items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found


def gpt2_file() -> Shapes:
    """The published file also has each layer's attention mask."""
    masks = {f"h.{i}.attn.bias": [1, 1, POSITIONS, POSITIONS] for i in range(LAYERS)}
    return gpt2_parameters() | masks


def write_model(path: Path, shapes: Shapes) -> int:
    """Its float32 values are random. Returns how many bytes they take."""
    header, total = {}, 0
    for name, shape in shapes.items():
        start, total = total, total + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, total]}
    text = json.dumps(header).encode()
    rng = random.Random(0)
    values = array("f", (rng.gauss(0, 0.1) for _ in range(PERIOD))).tobytes()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for offset in range(0, total, len(values)):
            file.write(values[: total - offset])
        file.flush()
        os.fsync(file.fileno())  # or the disk would be writing it during the rounds
    return total
