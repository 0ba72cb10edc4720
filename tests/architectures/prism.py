"""Files as Prism publishes them, with the blocks written out here from their description."""

import numpy as np

from bitnet_jax.formats.gguf.blocks import decode_floats
from bitnet_jax.formats.gguf.container import read_gguf, write_gguf
from bitnet_jax.formats.tensor_files import TypeAndShape

BONSAI_2 = (
    "random:width=128,layers=2,heads=2,kv_heads=1,ffn=256,context=64,sub_norms=false,qk_norm=true,attention_gate=true,"
    "rope_fraction=0.25,layer_types=linear_attention+full_attention,linear_heads=4,linear_key_heads=2,rotation=128,"
    "scale_group=128,table_group=128,activation_bits=null"
)


def blocks_of(values, kind):
    scales = abs(values := values.reshape(-1, 128)).max(1, keepdims=True).astype("<f2").view(np.uint8)
    digits = np.sign(values).astype(int) + 1
    if kind == "PQ2_0":
        return np.hstack([scales, np.uint8(digits.reshape(-1, 32, 4) @ 4 ** np.arange(4))])
    numbers = np.zeros((len(values), 26), int)
    for at in range(128):
        first_byte, first, count = (0, 0, 16) if at < 80 else (16, 80, 8) if at < 120 else (24, 120, 2)
        numbers[:, first_byte + (at - first) % count] += digits[:, at] * 3 ** (4 - (at - first) // count)
    return np.hstack([np.uint8(np.ceil(numbers * 256 / 243)), scales])


def as_prism(path, folder, kind, files=1, changes=()):
    """Our Q2_0 export without our own keys, in another type, and perhaps split."""
    metadata, tensors = read_gguf(path)
    keys = {key: np.asarray(value).tolist() for key, value in metadata.items() if not key.startswith("bitnet_jax.")}
    architecture, paths = keys.pop("general.architecture"), []
    for number in range(files):
        own = {name: tensors[name] for name in [*tensors][number::files]}
        layouts = {
            name: TypeAndShape(kind if each.type == "Q2_0" else each.type, each.shape) for name, each in own.items()
        }
        chunks = [
            (name, blocks_of(decode_floats(each), kind) if each.type == "Q2_0" else each.raw())
            for name, each in own.items()
        ]
        split = {"split.no": number, "split.count": files} if files > 1 else {}
        paths.append(folder / (f"prism-{number + 1:05d}-of-{files:05d}.gguf" if split else "prism.gguf"))
        write_gguf(paths[-1], architecture, split if number else keys | split | dict(changes), layouts, chunks)
    return paths
