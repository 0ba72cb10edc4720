"""Files from the Hugging Face Hub, downloaded into its client's cache."""

from pathlib import Path

from bitnet_jax.errors import InputError, first_line, import_extra


def hub_file(model: str, file: str, revision: str | None) -> Path | None:
    """None if the repository has no such file.

    A file that can't be reached is an error, because a model might load without it and then behave differently.
    """
    purpose = f"{model} isn't a file or a folder here, and downloading it"
    hub, errors = (import_extra(module, "hf", purpose) for module in ("huggingface_hub", "huggingface_hub.errors"))
    try:
        return Path(hub.hf_hub_download(model, file, revision=revision))
    except Exception as error:  # The client's exceptions differ from version to version.
        if isinstance(error, errors.LocalEntryNotFoundError):
            # The client raises this when it is offline, and also for a mirror's 404, which lacks the Hub's headers.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404 or hub.try_to_load_from_cache(model, file, revision=revision) is not None:
                return None
        elif isinstance(error, errors.EntryNotFoundError):
            return None
        reason = first_line(error.__cause__ or error)
        raise InputError(
            f"{model} isn't a file or a folder here, and the Hugging Face Hub didn't give its {file} ({reason}). "
            "Check the name and the network; for a gated model, run: hf auth login"
        ) from error
