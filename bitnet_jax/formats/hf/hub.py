"""A model from the Hugging Face Hub, into the client's cache. Only the files that are read are fetched."""

import re
from pathlib import Path

from bitnet_jax.data.tokenizers.bpe import MODEL_FILE
from bitnet_jax.data.tokenizers.pretrained import JSON_FILE
from bitnet_jax.errors import InputError
from bitnet_jax.formats.checksums import EXPORT_FILE, exported_files
from bitnet_jax.formats.gguf.container import split_names
from bitnet_jax.formats.hf import reader as hf_reader
from bitnet_jax.formats.hf.config import check_architecture
from bitnet_jax.formats.hf.tokenizer import TEXT_FILES
from bitnet_jax.formats.tensor_files import read_json
from bitnet_jax.system.hub import hub_file

HUB_NAME = re.compile(r"(?:hf://)?(?P<model>\w[\w.-]*/\w[\w.-]*)(?:/(?P<gguf>[^@]+\.gguf))?(?:@(?P<revision>.+))?")


def download(name: re.Match[str]) -> Path:
    """The folder, or the GGUF file, that a match of HUB_NAME stands for."""
    model = name["model"]
    if name["gguf"]:
        first, *_ = [_required_file(model, file, name["revision"]) for file in split_names(name["gguf"])]
        return first
    folder = _required_file(model, hf_reader.CONFIG_FILE, name["revision"]).parent
    check_architecture(read_json(folder / hf_reader.CONFIG_FILE), f"{name[0]}/{hf_reader.CONFIG_FILE}")
    commit = folder.name  # The other files must come from the same commit, even if the branch moves meanwhile.
    found = {file for file in (*TEXT_FILES, EXPORT_FILE) if hub_file(model, file, commit)}
    if JSON_FILE not in found:
        hub_file(model, MODEL_FILE, commit)
    if EXPORT_FILE in found:
        for file in exported_files(folder):
            if file.startswith(hf_reader.OWN_TOKENIZER):
                hub_file(model, file, commit)
    if not hub_file(model, hf_reader.WEIGHTS_FILE, commit) and (index := hub_file(model, hf_reader.INDEX_FILE, commit)):
        for shard in hf_reader.shard_names(index):
            _required_file(model, shard, commit)
    return folder


def _required_file(model: str, file: str, revision: str | None) -> Path:
    if path := hub_file(model, file, revision):
        return path
    raise InputError(
        f"{model} doesn't exist here, and the Hugging Face Hub has no {file} under that name. Check the name. "
        "A GGUF file there is named OWNER/MODEL/FILE.gguf."
    )
