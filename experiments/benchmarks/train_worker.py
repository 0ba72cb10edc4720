"""One contestant of the training benchmark. It trains until it is killed, and prints a JSON line after each step."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bitnet_jax import Config, load_config
from bitnet_jax.system.host import cpu_flags, peak_resident_bytes


def report(peak_bytes: int, **facts: Any) -> None:
    print(json.dumps({"time": time.perf_counter(), "peak_bytes": peak_bytes, **facts}), flush=True)


def run_ours(config: Config) -> None:
    from bitnet_jax import train

    train(config, on_metrics=lambda row: report(row["peak_memory_bytes"], loss=row["loss"]))


def run_transformers(config: Config, compiled: bool) -> None:
    """transformers' BitNet with online quantization or none, under bfloat16 autocast, with the config's optimizer.

    A CPU without bfloat16 instructions gets float32, as emulating them would make the peer unfairly slow.
    """
    import torch
    from transformers import BitNetConfig, BitNetForCausalLM
    from transformers.integrations.bitnet import AutoBitLinear

    shape, device = config.model, "cuda" if torch.cuda.is_available() else "cpu"
    if config.run.device not in ("auto", {"cuda": "gpu", "cpu": "cpu"}[device]):
        sys.exit(
            f"PyTorch would run on the {device}, and bitnet_jax on the {config.run.device}. Install a matching build."
        )

    class StraightThrough(torch.nn.Linear):
        def forward(self, x: Any) -> Any:
            w, x = self.weight, x.float()
            step, scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-5) / 127, w.abs().mean().clamp_min(1e-5)
            rounded_x, rounded_w = (x / step).round() * step, (w / scale).round().clamp(-1, 1) * scale
            w = torch.where((w - rounded_w).abs() <= scale / 2, w, w.detach()) if has_mask else w
            return torch.nn.functional.linear(x + (rounded_x - x).detach(), w + (rounded_w - w).detach())

    # AutoBitLinear has no trust mask, and compiled for a GPU by PyTorch 2.11 it skips work.
    has_mask = shape.quantizer == "trust_mask"
    make_ternary = StraightThrough if has_mask or device == "cuda" else partial(AutoBitLinear, online_quant=True)
    settings: dict[str, Any] = {
        "vocab_size": config.tokenizer.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_head_count,
        "hidden_act": shape.activation,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tie_head,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "use_cache": False,
    }
    model: Any = BitNetForCausalLM(BitNetConfig(**settings))
    for parent in list(model.model.layers.modules()) if shape.weights == "ternary" else []:
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                ternary = make_ternary(child.in_features, child.out_features, bias=False)
                ternary.weight = child.weight
                setattr(parent, name, ternary)
    model.to(device).train()
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2 and config.optimizer.name != "adamw"]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizer = torch.optim.AdamW(others, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if compiled else model
    rows = config.train.batch_size // config.train.accumulate
    is_held_back = os.environ.get("BITNET_JAX_KERNELS") in ("avx512_vnni", "avx_vnni", "avx2")
    has_bfloat16 = device == "cuda" or bool(cpu_flags() & {"avx512_bf16", "amx_bf16", "bf16"} and not is_held_back)
    muon_step = torch_muon(matrices, torch.bfloat16 if has_bfloat16 else torch.float32, config.optimizer.name, compiled)

    def add_gradients(forward: Any, tokens: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=has_bfloat16):
            loss = forward(input_ids=tokens, labels=tokens).loss / config.train.accumulate
        loss.backward()
        return loss

    draw = partial(torch.randint, config.tokenizer.vocab_size, (rows, shape.context), device=device)
    if compiled:
        tokens = draw()
        check_gradients(model, [partial(add_gradients, each, tokens) for each in (model, forward)])
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    while True:
        for _ in range(config.train.accumulate):
            loss = add_gradients(forward, draw())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        muon_step()
        model.zero_grad()
        report(torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes(), loss=loss.item())


def torch_muon(matrices: list[Any], dtype: Any, name: str, compiled: bool) -> Callable[[], None]:
    """torch.optim.Muon always multiplies in bfloat16, which would be unfairly slow on a CPU that emulates it."""
    import torch

    def update(matrix: Any, grad: Any, momentum: Any, running: Any) -> None:
        is_tall = matrix.shape[0] > matrix.shape[1]
        x = grad.lerp(momentum.lerp_(grad, 0.05), 0.95).to(dtype)
        x = (x.T if is_tall else x) / (x.norm() + 1e-8)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        x = (x.T if is_tall else x).float()
        if name == "normuon":
            now = x.square().mean(1, keepdim=True)
            weight = 1 / (running.lerp_(now, 0.05) + 1e-20)
            x = x * (weight * now.sum() / (now * weight).sum()).sqrt()
        matrix.mul_(1 - 1e-5).add_(x, alpha=-1e-4)

    run = torch.compile(update, dynamic=False) if compiled else update
    states = [(torch.zeros_like(matrix), torch.zeros_like(matrix[:, :1])) for matrix in matrices]

    @torch.no_grad()
    def step() -> None:
        for matrix, state in zip(matrices, states, strict=True):
            run(matrix, matrix.grad, *state)

    return step


def check_gradients(model: Any, eager_and_compiled: list[Callable[[], Any]]) -> None:
    """A compiler that skips work would win the race. Rounding differs between the two, hence the wide bound."""
    norms = []
    for add_gradients in eager_and_compiled:
        add_gradients()
        norms.append({name: 0 if p.grad is None else p.grad.norm().item() for name, p in model.named_parameters()})
        model.zero_grad()
    if wrong := [name for name, eager in norms[0].items() if not abs(norms[1][name] - eager) < 0.2 * eager]:
        sys.exit(f"Compiled, PyTorch gets other gradients for {len(wrong)} parameters, such as {wrong[0]}.")


def measure_limits() -> None:
    import jax

    from bitnet_jax.system.devices import describe_devices
    from bitnet_jax.training.monitoring.rates import matmul_rates

    devices = jax.devices()[:1]
    facts = {"platform": devices[0].platform, "device": describe_devices(devices), "jax": jax.__version__}
    print(json.dumps({**facts, "matmul_gops": matmul_rates(devices[0])}))


if __name__ == "__main__":
    kind, *overrides = sys.argv[1:]
    if kind == "limits":
        measure_limits()
    elif kind == "ours":
        run_ours(load_config("quickstart", overrides))
    else:
        run_transformers(load_config("quickstart", overrides), compiled=kind == "compiled")
