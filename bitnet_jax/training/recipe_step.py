"""The step for float and ramp phases, and for quantizers that have soft codes or act after each update."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bitnet_jax.config import Config
from bitnet_jax.core.model import Tree, each_projection, entries, with_entries, with_kernels, with_rounded
from bitnet_jax.core.objectives import Batch
from bitnet_jax.core.quant import Quantized, Quantizer, each_matrix, straight_through
from bitnet_jax.core.step import Step, StepMetrics, TrainState
from bitnet_jax.quantizers import eight_bit


def step_class(config: Config, backward: str = "float") -> type[Step]:
    quantizer, is_quantized = Quantizer.of(config.model), config.model.weights == "ternary" and not config.lora.rank
    is_special = is_quantized and (quantizer.sees_progress or hasattr(quantizer.definition, "after_update"))
    # A float source has outliers that int8 would lose, which is what its ramp is there to avoid.
    if (
        config.steps_until_ternary
        and (backward, config.model.activation_bits) == ("int8", 8)
        and not config.model.init_from
    ):
        return IntegerRampStep
    return RecipeStep if is_special or config.steps_until_ternary else Step


class RecipeStep(Step):
    def train_step(self, state: TrainState, batch: Batch, teacher_params: Any = None) -> tuple[TrainState, StepMetrics]:
        config, quantizer, progress = self.model.config, Quantizer.of(self.model.config), state.step / self.total_steps
        state, metrics = super().train_step(state, batch, teacher_params)
        if not hasattr(module := quantizer.definition, "after_update"):
            return state, metrics

        def after_update(w_IO: jax.Array, learned: Tree) -> jax.Array:
            arguments = *quantizer.arguments(w_IO, progress)[:2], progress, metrics.learning_rate
            new = module.apply({"params": learned}, *arguments, method="after_update").reshape(w_IO.shape)
            return jnp.where(metrics.applied, new, w_IO)

        kernels = each_projection(config, partial(each_matrix, after_update), blocks := state.params["blocks"])
        return state._replace(params=state.params | {"blocks": with_kernels(config, blocks, kernels)}), metrics

    def gradients(self, state: TrainState, batch: Batch, teacher_params: Any = None) -> Any:
        config, quantizer, progress = self.model.config, Quantizer.of(self.model.config), state.step / self.total_steps
        train, on_kernels = self.config.train, partial(super().gradients, state, batch, teacher_params)
        share = jnp.clip((state.step + 1 - train.float_steps) / (train.ramp_steps + 1), 0, 1)

        def codes() -> Tree:
            quantize = quantizer if quantizer.sees_progress else self.model.quantize
            return each_projection(config, partial(quantize, progress=progress), state.params["blocks"])

        def with_codes(prepare: Any) -> Any:
            return self.accumulate(partial(prepare, rounded=codes(), progress=progress), state, batch, teacher_params)

        def quantized() -> Any:
            if not quantizer.sees_progress:
                return on_kernels()
            # The integer kernels take over whenever all the codes are whole numbers.
            are_whole = jnp.stack([(each.codes == jnp.round(each.codes)).all() for each in codes().values()]).all()
            return jax.lax.cond(are_whole, on_kernels, lambda: with_codes(partial(with_rounded, config)))

        if not self.config.steps_until_ternary:
            return quantized()
        return jax.lax.cond(share < 1, lambda: with_codes(partial(self.blended, share)), quantized)

    def blended(self, share: jax.Array, blocks: Tree, rounded: Tree, progress: jax.Array) -> Tree:
        """Blocks whose weights are `share` of the way from the latent weights to the quantized ones."""
        config, kernels, codes = self.model.config, {}, {}
        surrogates = with_rounded(config, blocks, rounded, progress)
        for name, weights in rounded.items():
            kernel, surrogate = entries(blocks, name)["kernel"], entries(surrogates, name)["kernel"]
            surrogate = kernel if surrogate is kernel else (1 - share) * kernel + share * surrogate
            values = jnp.float32((1 - share) * kernel + share * weights.dequantize())
            kernels[name], codes[name] = straight_through(surrogate, values), self.blend_codes(values)
        return with_entries(with_kernels(config, blocks, kernels), "rounded", codes)

    def blend_codes(self, values: jax.Array) -> Quantized | None:
        return None


class IntegerRampStep(RecipeStep):
    """Holds the blend in int8, with a scale for each output, so that the integer kernels run from the first step."""

    def blend_codes(self, values: jax.Array) -> Quantized | None:
        return eight_bit(jax.lax.stop_gradient(values), (-2,))
