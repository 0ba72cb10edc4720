"""`train.convert`: a run's first weights, converted from a float model on the run's own text."""

import dataclasses
import logging
import tempfile
from pathlib import Path

import jax

from bitnet_jax.config.conversion import ConversionSettings
from bitnet_jax.conversion.calibration import draw_calibration
from bitnet_jax.conversion.walking import converted, ternary_config
from bitnet_jax.data import Corpus
from bitnet_jax.errors import InputError
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.training.startup.planning import first_state
from bitnet_jax.training.step import TrainState

log = logging.getLogger(__name__)


def converted_state(plan: TrainingPlan, start: warm_start.WarmStart, corpus: Corpus, folder: RunFolder) -> TrainState:
    if jax.process_count() > 1:
        raise InputError(
            "train.convert runs on one host. Run `bitnet-jax convert` first, name its output in model.init_from, and "
            "set train.convert=false."
        )
    source, settings = warm_start.source_of(start), ConversionSettings(seed=plan.config.run.seed)
    config = ternary_config(source, plan.config.model.scale_group)
    text = draw_calibration(corpus, plan.config.model, settings)
    with tempfile.TemporaryDirectory() as if_in_a_bucket:
        work = (folder.root.local or Path(if_in_a_bucket)) / "converting"
        with converted(source, config, text, settings.steps, work) as (stored, before, after):
            log.info(f"Converting took the held-out loss from {before:.4f} to {after:.4f}.")
            return first_state(plan, dataclasses.replace(start, source=stored))
