"""The method of `train.objective`, made ready for a run's first step."""

import json
from functools import partial

import jax

from bitnet_jax.config import Config
from bitnet_jax.config.branches import COMPUTE_KEYS
from bitnet_jax.errors import InputError
from bitnet_jax.runs.folder import RunFolder, RunRecord
from bitnet_jax.system.storage import Location
from bitnet_jax.training.distributed import hosts
from bitnet_jax.training.method import Method
from bitnet_jax.training.preferences.dpo import Dpo
from bitnet_jax.training.preferences.grpo import Grpo
from bitnet_jax.training.preferences.reference import has_reference, reference_params
from bitnet_jax.training.preferences.reference_table import ReferenceTable
from bitnet_jax.training.preferences.rewards import REWARDS
from bitnet_jax.training.runner import Runner
from bitnet_jax.training.snapshots import Snapshots

_FREE = (*COMPUTE_KEYS, "model.init_from")


def check_method(config: Config) -> None:
    if config.grpo.reward:
        REWARDS.named(config.grpo.reward)
    if config.train.objective == "grpo" and jax.process_count() > 1:
        raise InputError("GRPO runs on one host. Set distributed.mode=off.")


def make_method(snapshots: Snapshots, runner: Runner, folder: RunFolder, record: RunRecord) -> Method:
    plan, config = snapshots.plan, snapshots.plan.config
    usual = plan, snapshots.corpus, runner, record.data_start
    reference = partial(reference_params, plan, snapshots.start, record.reference)
    if config.train.objective == "next_token":
        return Method(*usual)
    if config.train.objective == "grpo":
        return Grpo(*usual, snapshots, reference() if has_reference(config) else None)
    settings = {key: value for key, value in config.model.changed_settings.items() if f"model.{key}" not in _FREE}
    model = json.dumps([record.reference or (record.base or {}).get("fingerprints"), settings], sort_keys=True)
    table = hosts.on_every_host(partial(ReferenceTable.read, folder.root, model))
    if not table and record.branch:  # It takes its parent's numbers, which another machine might round differently.
        parents = hosts.on_every_host(partial(ReferenceTable.read, Location(record.branch["parent"]), model))
        table = parents and ReferenceTable(model, nats=parents.nats)
    dpo = Dpo(*usual, table or ReferenceTable(model))
    dpo.complete_table(reference, lambda: dpo.table.write(folder.root) if hosts.is_primary() else None)
    return dpo
