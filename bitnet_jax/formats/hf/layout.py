"""Where transformers holds a tensor in another form than ours."""

import logging
import re

import numpy as np

from bitnet_jax.config import ModelConfig
from bitnet_jax.formats.architectures import architecture_of
from bitnet_jax.formats.names import Part
from bitnet_jax.formats.tensor_files import Tensor

log = logging.getLogger(__name__)

_OLD_NAMES = {
    ".inner_attn_ln.": ".attn_sub_norm.",  # 1bitLLM's.
    ".mlp.ffn_layernorm.": ".mlp.ffn_sub_norm.",
    "model.language_model.": "model.",
}
_UNUSED = {"model.visual.": "vision tower", "mtp.": "multi-token prediction head"}
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def standard_tensors(tensors: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """The text model's, with one for each matrix of each expert."""
    for prefix, what in _UNUSED.items():
        if any(name.startswith(prefix) for name in tensors):
            log.info(f"The {what} of {origin} is left out.")
    # Older checkpoints store RoPE's frequencies, which transformers works out afresh too.
    kept = (name for name in tensors if not (name.startswith((*_UNUSED,)) or name.endswith("rotary_emb.inv_freq")))
    tensors = {name: tensors[name] for name in kept}
    for theirs, usual in _OLD_NAMES.items():
        for name in [name for name in tensors if theirs in name and name.replace(theirs, usual) not in tensors]:
            tensors[name.replace(theirs, usual)] = tensors.pop(name)
    for fused in filter(None, [*map(_FUSED_EXPERTS.fullmatch, tensors)]):
        sides, shape = fused[2].split("_"), tensors[fused[0]].shape
        if len(shape) == 3 and shape[1] % len(sides) == 0:
            names = [f"{fused[1]}.{expert}.{side}_proj.weight" for expert in range(shape[0]) for side in sides]
            tensors |= zip(
                names, tensors.pop(fused[0]).split([(shape[1] // len(sides), shape[2])] * len(names)), strict=True
            )
    return tensors


def hf_shape(part: Part) -> tuple[int, ...]:
    """Of one expert's matrix, if it has experts."""
    return (part.shape[0], 1, part.shape[1]) if part.name == "delta_conv" else part.shape[-2:]


def gain_offset(config: ModelConfig, name: str) -> np.float32:
    """What is added to the stored values."""
    return np.float32(architecture_of(config).has_offset_norms and name.endswith("_norm") and name != "delta_norm")
