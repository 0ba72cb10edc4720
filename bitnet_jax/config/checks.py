"""Refusing settings that are each valid, but contradict one another or would have no effect."""

import math

from bitnet_jax.config.architecture import check_architecture
from bitnet_jax.config.data import check_data
from bitnet_jax.config.rope import check_rope_scaling
from bitnet_jax.config.schema import (
    ADAPTER_FORMATS,
    INT32,
    QUANTIZATION_SETTINGS,
    Config,
    DistillConfig,
    DistributedConfig,
    LoraConfig,
    ModelConfig,
    StreamingConfig,
    TrainConfig,
)
from bitnet_jax.errors import InputError


def check_config(config: Config) -> None:
    if (tokens := config.train.batch_size * config.model.context) > INT32:
        raise InputError(
            f"train.batch_size times model.context is {tokens:,} tokens a step, and the most is {INT32:,}. Lower one."
        )
    if config.model.init_from == "":
        raise InputError("model.init_from is empty. Name a model, or remove it.")
    if config.run.branch_from == "":
        raise InputError("run.branch_from is empty. Name a checkpoint as RUN@STEP, or remove it.")
    if config.run.branch_from and config.implied:  # These are checked once the parent has filled in the rest.
        train = TrainConfig(config.train.steps, config.train.epochs, tokens=config.train.tokens)
        config = Config(config.run, data=config.data, train=train, distributed=config.distributed)
    else:
        _check_learning(config)
    check_data(config.tokenizer, config.data)
    _check_distributed(config.distributed)
    train = config.train
    if any(step < 1 for step in config.checkpoint.keep_steps):
        raise InputError(f"checkpoint.keep_steps counts from 1, so it can't be {[*config.checkpoint.keep_steps]}.")
    if not config.run.dir:
        raise InputError("run.dir is empty. Name a folder for the run.")
    steps = config.run.profile_steps
    if steps and not (len(steps) == 2 and 1 <= steps[0] <= steps[1]):
        raise InputError(f"run.profile_steps takes a first and a last step, such as [10,12], not {list(steps)}.")
    if not (train.steps or train.epochs or train.tokens):
        raise InputError("The run has no length. Set train.steps, train.tokens or train.epochs.")
    if train.batch_size % train.accumulate:
        raise InputError(
            f"train.accumulate ({train.accumulate}) must divide train.batch_size ({train.batch_size}), "
            "which counts the sequences of a whole update."
        )
    for axis, size in vars(config.mesh).items():
        if size == 0:
            raise InputError(f"mesh.{axis} must be at least 1, or -1 for all the remaining devices, not 0.")
    if config.mesh.fsdp == config.mesh.tensor == -1:
        raise InputError("mesh.fsdp and mesh.tensor can't both be -1. Give one of them a size.")


def _check_learning(config: Config) -> None:
    if config.model.init_from is None or not config.implied:  # Otherwise the shape isn't known yet.
        check_model(config.model)
    _check_recipe(config)
    _check_adapters(config)


def check_model(model: ModelConfig) -> None:
    if model.head_dim is None and (model.width % model.heads or model.head_size % 2):
        fitting = [str(heads) for heads in range(1, min(model.width, 128) + 1) if model.width % (2 * heads) == 0]
        raise InputError(
            f"model.heads ({model.heads}) must divide model.width ({model.width}) into heads of even size. "
            + (f"Use one of {', '.join(fitting)}." if fitting else "Use an even width.")
        )
    if model.head_size % 2:
        raise InputError(f"model.head_dim must be even, as RoPE turns pairs of values, not {model.head_size}.")
    if model.rope_scaling:
        check_rope_scaling(model.rope_scaling)
    if model.heads % model.kv_head_count:
        raise InputError(f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads}).")
    if model.matmul not in ("auto", "native", "fused") and (model.matmul == "float") != (model.weights == "float"):
        raise InputError(f"model.matmul={model.matmul} doesn't suit model.weights={model.weights}. Leave it at auto.")
    if model.backward == "int8" and (model.weights == "float" or model.matmul == "fake"):
        raise InputError("model.backward=int8 needs ternary weights on an integer matmul path. Leave it at auto.")
    check_architecture(model)
    if model.weights == "ternary":
        _check_quantization(model)


def _check_quantization(model: ModelConfig) -> None:
    inputs = {"output": model.attention_width, "down": model.ffn}
    common = math.gcd(model.width, *(size for name, size in inputs.items() if name not in model.float_projections))
    if model.scale_group and common % model.scale_group:
        fitting = [str(size) for size in range(2, common + 1) if common % size == 0][-6:]
        heads = "" if model.heads_fill_width else f", heads x head_dim ({model.attention_width})"
        raise InputError(
            f"model.scale_group ({model.scale_group}) must divide model.width ({model.width}){heads} and model.ffn "
            f"({model.ffn}). " + (f"Use one of {', '.join(fitting)}." if fitting else "Use model.per_channel=true.")
        )
    if not all(-model.layers <= layer < model.layers for layer in model.float_layers):
        raise InputError(
            f"model.float_layers counts from 0 to {model.layers - 1}, or back from -1, so it can't be "
            f"{[*model.float_layers]}."
        )
    if all(map(model.is_float, range(model.layers))):
        raise InputError("model.float_layers leaves nothing to quantize. Set model.weights=float instead.")
    names = [option.partition("=")[0].strip() for option in model.quantizer_options if "=" in option]
    if len(set(names)) < len(model.quantizer_options):
        raise InputError(
            f"model.quantizer_options takes NAME=VALUE once for each name, as [limit=1.2] does, not "
            f"{[*model.quantizer_options]}."
        )


def _check_recipe(config: Config) -> None:
    """Refuse an option that the other settings would leave without effect."""
    model, optimizer, streaming = config.model, config.optimizer, config.streaming
    is_float = model.weights == "float"
    requirements = {
        **{
            f"model.{name}": (is_float and getattr(model, name) != getattr(ModelConfig, name), "model.weights=ternary")
            for name in QUANTIZATION_SETTINGS
        },
        "model.backward=int8": (model.backward == "int8" and not model.activation_bits, "model.activation_bits"),
        "optimizer.decay_fraction": (
            optimizer.decay_fraction and optimizer.schedule != "wsd",
            "optimizer.schedule=wsd",
        ),
        "optimizer.adamw_lr": (optimizer.adamw_lr and optimizer.name == "adamw", "optimizer.name=muon"),
        "The distill section": (config.distill != DistillConfig() and not config.distill.teacher, "distill.teacher"),
        "The lora section": (config.lora != LoraConfig() and not config.lora.rank, "lora.rank"),
        "The streaming section": (streaming != StreamingConfig() and not config.lora.rank, "lora.rank"),
        "streaming.buffers": (streaming.buffers and streaming.tier == "resident", "streaming.tier=host or disk"),
        "eval.task_limit": (config.eval.task_limit and not config.eval.tasks, "eval.tasks"),
        "eval.task_chat": (config.eval.task_chat and not config.eval.tasks, "eval.tasks"),
        **{
            f"run.export={format}": (format in config.run.export and not config.lora.rank, "lora.rank")
            for format in ADAPTER_FORMATS
        },
    }
    for name in ("folders", "io", "verify", "simulated_mb_per_second"):
        is_set = getattr(streaming, name) != getattr(StreamingConfig, name)
        requirements[f"streaming.{name}"] = is_set and streaming.tier != "disk", "streaming.tier=disk"
    for key, (is_unmet, needed) in requirements.items():
        if is_unmet:
            raise InputError(f"{key} has no effect without {needed}. Set that, or restore the default.")
    if model.experts and model.experts_per_token == 1 and model.normalize_routing and not model.init_from:
        raise InputError(
            "With model.experts_per_token=1, a normalized share is always 1, so the router would learn nothing. "
            "Set model.normalize_routing=false, or give a token two experts."
        )
    is_convertible = model.init_from and (model.scale_group or model.per_channel) and not config.lora.rank
    if config.train.convert and not (is_convertible and not model.float_layers and not model.float_projections):
        raise InputError(
            "train.convert needs a float model in model.init_from, model.scale_group or model.per_channel, and neither "
            "LoRA nor parts that stay float. Set those, or train.convert=false."
        )


def _check_adapters(config: Config) -> None:
    if not config.lora.rank:
        return
    if not config.model.init_from:
        raise InputError("lora.rank needs a base to adapt. Name a MODEL in model.init_from.")
    targets, folders = config.lora.targets, config.streaming.folders
    if not targets or len(set(targets)) < len(targets):
        raise InputError(f"lora.targets must name some projections once each, as [query,value] does, not {[*targets]}.")
    if any(not folder or "://" in folder for folder in folders):
        raise InputError(f"streaming.folders must be local or mounted folders, not {[*folders]}.")
    unsuited = {
        "distill.teacher": config.distill.teacher,
        "train.float_steps": config.train.float_steps,
        "train.ramp_steps": config.train.ramp_steps,
        "model.float_layers": config.model.float_layers,
        "model.remat=matmuls": config.model.remat == "matmuls",
        "mesh.fsdp": config.mesh.fsdp != 1,
        "mesh.tensor": config.mesh.tensor != 1,
    }
    for key, is_set in unsuited.items():
        if is_set:
            raise InputError(f"{key} doesn't work with lora.rank, whose base runs frozen, a layer at a time. Unset it.")
    if config.eval.tasks and config.streaming.tier != "resident":
        raise InputError("eval.tasks needs the whole base in memory. Unset it, or set streaming.tier=resident.")
    if config.lora.ternary:
        for format in set(config.run.export) & {*ADAPTER_FORMATS}:
            raise InputError(f"run.export={format} holds float adapters. With lora.ternary, export hf, gguf or ollama.")
    elif set(config.run.export) - {*ADAPTER_FORMATS, "ollama"}:
        raise InputError(
            "A LoRA run exports only its adapters. Set run.export=peft, gguf-adapter or ollama, and merge with "
            "`bitnet-jax export`."
        )


def _check_distributed(hosts: DistributedConfig) -> None:
    explicit = (hosts.coordinator, hosts.processes, hosts.process_id)
    if explicit == (None, None, None):
        return
    if hosts.mode == "off":
        raise InputError("distributed.mode=off contradicts the other distributed keys. Remove one or the others.")
    if hosts.coordinator is None or hosts.processes is None or hosts.process_id is None:
        raise InputError("Set distributed.coordinator, distributed.processes and distributed.process_id together.")
    if not hosts.coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"distributed.coordinator must be HOST:PORT, not {hosts.coordinator!r}.")
    if hosts.process_id >= hosts.processes:
        raise InputError(f"distributed.process_id counts from 0, so it must be below {hosts.processes}.")
