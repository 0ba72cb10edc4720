"""Writing and reading the blocks of GGUF's tensors.

Quantized blocks are packed here, straight from int8. The `gguf` package's quantizers go through floats, which takes
six to fourteen times as long, and its Q4_0 can't hold -1, 0 and 1 exactly.
"""

import gguf
import numpy as np

from bitnet_jax.formats import grids
from bitnet_jax.formats.gguf import two_bits
from bitnet_jax.formats.gguf.container import TQ_TYPES, TYPES
from bitnet_jax.formats.gguf.two_bits import TWO_BIT_TYPES
from bitnet_jax.formats.tensor_files import PLAIN_TYPES, Tensor, damaged, unsupported
from bitnet_jax.weights.latent import by_scale

# Three runs of bytes: (how many bytes, the base-3 digits in each). A byte's digits are a run's length apart.
_BASE_3_RUNS = {"TQ1_0": ((32, 5), (16, 5), (4, 4)), "PTQ1_0": ((16, 5), (8, 5), (2, 4))}


def encode_floats(values_RC: np.ndarray, kind: str) -> np.ndarray:
    if kind != "Q8_0":
        with np.errstate(over="ignore"):  # Reading the file back reports it.
            return values_RC.astype(PLAIN_TYPES[kind])
    # The package's Q8_0 rounds the values before it rounds their step to float16, which adds to the error.
    blocks = values_RC.reshape(-1, 32)
    steps = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype("<f2")
    levels = np.clip(np.rint(blocks / np.where(steps == 0, 1, steps)), -127, 127).astype(np.int8)
    return np.concatenate([steps.view(np.uint8), levels.view(np.uint8)], axis=1)


def decode_floats(tensor: Tensor, rows: slice = slice(None)) -> np.ndarray:
    if tensor.type in PLAIN_TYPES:
        return tensor.floats(rows)
    if tensor.type in TWO_BIT_TYPES:
        return two_bits.decode_floats(tensor, rows)
    if tensor.type == "PTQ1_0":
        codes_IO, steps_BO = _ternary_blocks(tensor, rows)
        return grids.transposed(codes_IO) * np.repeat(steps_BO.T, TYPES["PTQ1_0"].values, axis=1)
    try:
        with np.errstate(invalid="ignore"):  # `finite` reports it.
            return tensor.finite(gguf.dequantize(tensor.raw(rows), gguf.GGMLQuantizationType[tensor.type]))
    except NotImplementedError as error:
        raise unsupported(tensor.path, f"the type {tensor.type}") from error


def _values(tensor: Tensor, rows: slice = slice(None)) -> np.ndarray:
    return tensor.values(rows) if tensor.type in ("F16", "BF16") else decode_floats(tensor, rows)


def _magnitudes(tensor: Tensor, rows: slice) -> np.ndarray | None:
    if tensor.type in TWO_BIT_TYPES:
        return two_bits.step_magnitudes(tensor, rows)
    if tensor.type == "PTQ1_0":
        return grids.magnitudes(_blocks(tensor, rows)[..., -2:].copy().view("<f2")[..., 0])
    return grids.magnitudes(_values(tensor, rows))


GRID_SOURCE = grids.Source(
    _magnitudes, lambda tensor: TYPES[tensor.type].values if tensor.type in (*TWO_BIT_TYPES, "PTQ1_0") else 1
)


def encode_codes(codes_IO: np.ndarray, scale_GO: np.ndarray, kind: str) -> np.ndarray:
    """The blocks of the transposed matrix. Transposing is the slow part, so it is done last, on the packed bytes."""
    if kind == "I2_S":
        return two_bits.encode_i2_s(codes_IO, scale_GO.item())
    _, values, size, _ = TYPES[kind]
    inputs, outputs = codes_IO.shape
    steps_OB = np.broadcast_to(scale_GO.T.astype("<f2"), (outputs, len(scale_GO)))
    steps_OB = np.repeat(steps_OB, inputs // values // len(scale_GO), axis=1)
    if kind == "F16":
        return codes_IO.T * steps_OB
    digits = (codes_IO + np.int8({"Q4_0": 8, "Q8_0": 0}.get(kind, 1))).view(np.uint8).reshape(-1, values, outputs)
    if kind == "Q8_0":
        body = digits
    elif kind == "Q4_0":
        body = digits[:, :16] | digits[:, 16:] << 4
    elif kind in ("TQ2_0", "Q2_0"):
        planes = digits.reshape(-1, 4, 32 if kind == "TQ2_0" else 1, outputs)
        body = planes[:, 0] | planes[:, 1] << 2 | planes[:, 2] << 4 | planes[:, 3] << 6
    else:
        runs, start = [], 0
        for length, count in _BASE_3_RUNS[kind]:
            planes = digits[:, start : start + length * count].reshape(-1, count, length, outputs)
            number = sum(planes[:, place] * np.uint16(3 ** (4 - place)) for place in range(count))
            # A fraction of 256, rounded up, so that multiplying by 3 brings each digit to the top.
            runs.append(np.asarray((number * 256 + 242) // 243, np.uint8))
            start += length * count
        body = np.concatenate(runs, axis=1)
    body = body.reshape(-1, size - 2, outputs).transpose(2, 0, 1)
    step = np.ascontiguousarray(steps_OB)[..., None].view(np.uint8)
    blocks = np.empty((*body.shape[:2], size), np.uint8)
    return np.concatenate([body, step] if kind in TQ_TYPES else [step, body], axis=2, out=blocks)


def decode_codes(
    tensor: Tensor, scale_shape: tuple[int, int] = (1, 1), is_ternary: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 codes [inputs, outputs] and their scales, or None if the matrix isn't of that form."""
    blocks: tuple[np.ndarray, np.ndarray] | None
    if tensor.type in (*TQ_TYPES, "PTQ1_0"):
        blocks = _ternary_blocks(tensor)
    elif tensor.type in TWO_BIT_TYPES:
        blocks = two_bits.decode_blocks(tensor)
    elif not is_ternary and tensor.type in ("Q4_0", "Q8_0"):
        blocks = _integer_blocks(tensor)
    else:
        ternary = grids.split_ternary(_values(tensor), scale_shape)
        return ternary and (ternary[0], tensor.finite(ternary[1]))
    if blocks is None or len(blocks[1]) % scale_shape[0]:
        return None
    codes_IO, steps_BO = blocks
    if 0 <= steps_BO.min() == steps_BO.max():
        return codes_IO, np.full(scale_shape, steps_BO.max())
    steps = by_scale(steps_BO, scale_shape)
    if steps.min() > 0 and (steps == steps[:, :1]).all():
        return codes_IO, steps[:, 0].copy()
    # A block of zeros may have any scale, and has 0 from llama.cpp.
    codes_BIO = codes_IO.reshape(len(steps_BO), -1, codes_IO.shape[1]) * np.sign(steps_BO).astype(np.int8)[:, None]
    steps = by_scale(np.abs(steps_BO) * codes_BIO.any(axis=1), scale_shape)
    scale = steps.max(axis=1)
    return (codes_BIO.reshape(codes_IO.shape), scale) if ((steps == scale[:, None]) | (steps == 0)).all() else None


def _integer_blocks(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The codes [inputs, outputs], and the steps [blocks, outputs]."""
    outputs, inputs = tensor.shape
    blocks = tensor.raw().reshape(outputs, inputs // 32, -1)
    body = blocks[..., 2:]
    if tensor.type == "Q4_0":
        body = np.concatenate([body & 15, body >> 4], axis=2) - np.uint8(8)
    steps_OB = tensor.finite(blocks[..., :2].view("<f2").astype(np.float32))[..., 0]
    return np.ascontiguousarray(body.view(np.int8).reshape(outputs, inputs).T), steps_OB.T


def _blocks(tensor: Tensor, rows: slice) -> np.ndarray:
    raw = tensor.raw(rows)
    return raw.reshape(len(raw), -1, TYPES[tensor.type].size)


def _ternary_blocks(tensor: Tensor, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    blocks, inputs = _blocks(tensor, rows), tensor.shape[1]
    outputs, steps_OB = len(blocks), tensor.finite(blocks[..., -2:].view("<f2").astype(np.float32))[..., 0]
    digits = np.empty((blocks.shape[1], TYPES[tensor.type].values, outputs), np.uint8)
    for index, target in enumerate(digits):
        body = np.ascontiguousarray(blocks[:, index, :-2].copy().T)  # A compact copy transposes faster.
        if tensor.type == "TQ2_0":
            planes = target.reshape(2, 4, 32, outputs)
            np.right_shift(
                body.reshape(2, 1, 32, outputs), np.arange(0, 8, 2, dtype=np.uint8)[:, None, None], out=planes
            )
            target &= 3
        else:
            lengths = _BASE_3_RUNS[tensor.type]
            runs = zip(np.split(body, np.cumsum([length for length, _ in lengths[:-1]])), lengths, strict=True)
            shifted = np.concatenate([run * np.uint8(3**place) for run, (_, count) in runs for place in range(count)])
            target[:] = shifted * np.uint16(3) >> 8
        if target.max() > 2:
            raise damaged(tensor.path, f"{tensor.name} holds a code that isn't ternary")
        target -= 1
    return digits.view(np.int8).reshape(inputs, outputs), steps_OB.T
