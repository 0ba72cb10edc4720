"""`--dry-run`: the plan, and about how long it takes. It runs no arm, and writes nothing."""

from bitnet_jax.config import Config
from bitnet_jax.data.sources import check_sources
from bitnet_jax.data.tokenizer_loading import planned_vocab_size
from bitnet_jax.lora.streaming.layout import LayerLayout
from bitnet_jax.reporting.markup import text_table
from bitnet_jax.system.devices import find_devices
from bitnet_jax.training.monitoring.rates import matmul_rates, training_flops
from bitnet_jax.training.startup import warm_start
from experiments.probe.plan import Plan, positions

START_UP_SECONDS = 7
SHARE_OF_MATMUL_RATE = 0.4
DRIVE_MB_PER_SECOND = 1000


def describe_plan(plan: Plan) -> str:
    options, starts = plan.options, {}
    for layout, config in plan.layouts.items():
        check_sources(config.data)
        starts[layout] = warm_start.resolve(config)
    device = find_devices(next(iter(plan.layouts.values())).run.device)[0]
    flops_per_second = 1e9 * SHARE_OF_MATMUL_RATE * max(matmul_rates(device).values())
    steps = options.warmup_steps + options.timed_steps
    rows, total = [["round", "layout", "batch", "tokens", "then", "about, s"]], options.rest_seconds
    for position in positions(plan.layouts, options.batches):
        config, vocab_size = starts[position.layout].config, starts[position.layout].vocab_size
        tokens, has_floor = position.batch * config.model.context, position.layout in plan.with_floors
        flops = training_flops(config, vocab_size or planned_vocab_size(config.tokenizer)) * tokens
        computing = flops * (1.5 if config.lora.rank else 1) / flops_per_second  # LoRA recomputes each layer.
        seconds = START_UP_SECONDS + steps * (max(computing, _reading_seconds(config)) + computing * has_floor)
        rows.append([*map(str, position), f"{tokens:,}", "floor" * has_floor, f"{seconds:,.0f}"])
        total += seconds * (3 if len(rows) == 2 else 1)  # The check and the build arm cost about as much as the first.
    most = (len(rows) * options.time_cap_seconds + options.rest_seconds) / 60
    notes = [
        f"First come a check of the store, a build arm and a rest of {options.rest_seconds:g} s. Each arm takes "
        f"{options.warmup_steps} warm-up and {options.timed_steps} timed steps. The files go to {plan.folder}.",
        f"Duration: about {total / 60:,.1f} minutes, guessing {SHARE_OF_MATMUL_RATE:.0%} of this machine's measured "
        f"matmul rate and {DRIVE_MB_PER_SECOND:,} MB/s from a real drive. The time caps allow {most:,.0f} minutes, "
        "apart from voids and building the token cache and the store.",
    ]
    return text_table(rows, notes)


def _reading_seconds(config: Config) -> float:
    streaming = config.streaming
    if streaming.tier != "disk":
        return 0
    rate = 1e6 * streaming.drives * (streaming.simulated_mb_per_second or DRIVE_MB_PER_SECOND)
    return (2 * config.model.layers - 1) * LayerLayout(config.model).size / rate
