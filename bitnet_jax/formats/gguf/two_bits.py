"""Q2_0, Prism's wider form of it, and I2_S. Each holds code + 1 in two bits."""

import dataclasses

import numpy as np

from bitnet_jax.formats.gguf.container import TYPES
from bitnet_jax.formats.grids import magnitudes, transposed
from bitnet_jax.formats.tensor_files import Tensor, damaged

TWO_BIT_TYPES = ("Q2_0", "PQ2_0", "I2_S")
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
_CODES_OF_BYTE = ((np.arange(256)[:, None] >> _SHIFTS) & 3).astype(np.float32) - 1


def encode_i2_s(codes_IO: np.ndarray, scale: float) -> np.ndarray:
    planes = (codes_IO + np.int8(1)).view(np.uint8).reshape(-1, 4, 32, codes_IO.shape[1])
    body = (planes[:, 0] << 6 | planes[:, 1] << 4 | planes[:, 2] << 2 | planes[:, 3]).reshape(-1, codes_IO.shape[1])
    trailer = np.array([scale, *[0] * (TYPES["I2_S"].trailer // 4 - 1)], "<f4")
    return np.concatenate([transposed(body).reshape(-1), trailer.view(np.uint8)])


def _read(tensor: Tensor, rows: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """The codes' bytes [rows, inputs / 4], and the steps [rows, blocks]."""
    raw, kind = tensor.raw(rows), TYPES[tensor.type]
    if tensor.type == "I2_S":
        if _has_code_two(raw):
            raise damaged(tensor.path, f"{tensor.name} holds a code that isn't ternary")
        return raw, _i2_s_steps(tensor, len(raw))
    blocks = raw.view([("step", "<f2"), ("body", f"V{kind.size - 2}")])
    return blocks["body"].copy().view(np.uint8), blocks["step"].copy()


def _i2_s_steps(tensor: Tensor, rows: int) -> np.ndarray:
    scale = dataclasses.replace(tensor, type="F32", shape=(1,), offset=tensor.offset + tensor.size, size=4).floats()
    return np.full((rows, tensor.shape[1] // TYPES["I2_S"].values), scale.item(), np.float32)


def _has_code_two(body: np.ndarray) -> bool:
    words = body.view(np.uint64)
    return bool(np.bitwise_or.reduce(words & words >> 1, axis=None) & 0x5555_5555_5555_5555)


def step_magnitudes(tensor: Tensor, rows: slice) -> np.ndarray | None:
    """None if the rows aren't ternary: Q2_0 also has a code for +2."""
    if tensor.type == "I2_S":
        return magnitudes(_i2_s_steps(tensor, 1))
    body, steps = _read(tensor, rows)
    return None if _has_code_two(body) else magnitudes(steps)


def decode_floats(tensor: Tensor, rows: slice) -> np.ndarray:
    body, steps = _read(tensor, rows)
    values = _CODES_OF_BYTE.take(body, axis=0)
    if tensor.type == "I2_S":
        values = values.reshape(-1, 32, 4)[:, :, ::-1].swapaxes(1, 2)
    values = values.reshape(*steps.shape, -1)
    values *= tensor.finite(steps.astype(np.float32))[:, :, None]
    return values.reshape(len(body), -1)


def decode_blocks(tensor: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """The codes [inputs, outputs] and the steps [blocks, outputs], if they are ternary."""
    (body, steps_OB), outputs = _read(tensor), tensor.shape[0]
    if _has_code_two(body):
        return None
    # Q2_0 has four neighbours in a byte, from the low bits up. I2_S has every 32nd, from the high bits down.
    apart, shifts = (32, _SHIFTS[::-1]) if tensor.type == "I2_S" else (1, _SHIFTS)
    digits = transposed(body).reshape(-1, 1, apart * outputs) >> shifts[:, None]
    digits &= 3
    digits -= 1
    return digits.view(np.int8).reshape(-1, outputs), tensor.finite(np.ascontiguousarray(steps_OB.T, np.float32))
