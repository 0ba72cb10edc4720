"""A model from the Hugging Face Hub, into the client's cache. Only the files that are read are fetched."""

import re
from pathlib import Path

from bitnet_jax.data.tokenizers.bpe import MODEL_FILE
from bitnet_jax.data.tokenizers.pretrained import JSON_FILE
from bitnet_jax.errors import InputError, import_extra
from bitnet_jax.formats.hf import reader as hf_reader
from bitnet_jax.formats.hf.config import check_architecture
from bitnet_jax.formats.hf.tokenizer import TEXT_FILES
from bitnet_jax.formats.tensor_files import read_json

HUB_NAME = re.compile(r"(?:hf://)?(?P<model>\w[\w.-]*/\w[\w.-]*)(?:/(?P<gguf>[^@]+\.gguf))?(?:@(?P<revision>.+))?")


def download(name: re.Match[str]) -> Path:
    """The folder, or the GGUF file, that a match of HUB_NAME stands for."""
    repository = _Repository(name["model"], name["revision"])
    if name["gguf"]:
        return repository.require(name["gguf"])
    folder = repository.require(hf_reader.CONFIG_FILE).parent
    check_architecture(read_json(folder / hf_reader.CONFIG_FILE), f"{name[0]}/{hf_reader.CONFIG_FILE}")
    repository.revision = folder.name  # The commit, so that all the files are of one.
    found = {file for file in (*TEXT_FILES, hf_reader.EXPORT_FILE) if repository.find(file)}
    if JSON_FILE not in found:
        repository.find(MODEL_FILE)
    if hf_reader.EXPORT_FILE in found:
        for file in hf_reader.exported_files(folder):
            if file.startswith(hf_reader.OWN_TOKENIZER):
                repository.find(file)
    if not repository.find(hf_reader.WEIGHTS_FILE) and (index := repository.find(hf_reader.INDEX_FILE)):
        for shard in hf_reader.shard_names(index):
            repository.require(shard)
    return folder


class _Repository:
    def __init__(self, model: str, revision: str | None) -> None:
        self.model, self.revision = model, revision
        self._hub = import_extra("huggingface_hub", "hf", f"{model} doesn't exist here, and downloading it")

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise InputError(
            f"{self.model} doesn't exist here, and the Hugging Face Hub has no {file} under that name. Check the name. "
            "A GGUF file there is named OWNER/MODEL/FILE.gguf."
        )

    def find(self, file: str) -> Path | None:
        try:
            return Path(self._hub.hf_hub_download(self.model, file, revision=self.revision))
        except Exception as error:  # The client's exceptions differ from version to version.
            if self._is_absent(file, error):
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"{self.model} doesn't exist here, and the Hugging Face Hub didn't give its {file} ({reason}). "
                "Check the name and the network; for a gated model, run: hf auth login"
            ) from error

    def _is_absent(self, file: str, error: Exception) -> bool:
        """A file that merely can't be reached isn't absent: the model would load without it, and differently."""
        errors = self._hub.errors
        if not isinstance(error, errors.LocalEntryNotFoundError):
            return isinstance(error, errors.EntryNotFoundError)
        response = getattr(error.__cause__, "response", None)
        remembered = self._hub.try_to_load_from_cache(self.model, file, revision=self.revision)
        return remembered is not None or getattr(response, "status_code", None) == 404
