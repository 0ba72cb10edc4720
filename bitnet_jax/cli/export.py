"""`bitnet-jax export`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_model
from bitnet_jax.config.schema import EXPORT_FORMATS


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    formats = (
        "hf is packed, hf-latent trains in transformers, gguf is for llama.cpp, ollama is a folder for `ollama create`,"
        " and peft and gguf-adapter hold LoRA adapters"
    )
    parser.add_argument("--format", required=True, choices=EXPORT_FORMATS, help=formats)
    parser.add_argument("--output", required=True, metavar="PATH", help="a folder, or a file for gguf and gguf-adapter")
    types = "TQ2_0 (the default), the smaller TQ1_0, Q2_0 for GPUs, Q4_0 for an old llama.cpp, or I2_S for bitnet.cpp"
    parser.add_argument("--ternary-type", metavar="TYPE", help=f"for gguf: {types}")
    types = "F16 (the default, but a ternary embedding stays packed), BF16, F32 or Q8_0"
    parser.add_argument("--embedding-type", metavar="TYPE", help=f"for gguf: {types}")
    parser.add_argument("--merge", action="store_true", help="add LoRA adapters to their base's weights, as floats")


def run(arguments: Namespace) -> int:
    from bitnet_jax.formats.exporting.export import export

    options = {name: getattr(arguments, name) for name in ("ternary_type", "embedding_type", "base", "merge")}
    print(export(arguments.model, arguments.format, arguments.output, arguments.checkpoint, **options))
    return 0
