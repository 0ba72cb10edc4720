"""reference.npz: the reference's loss on each answer, found by a hash of its tokens."""

import hashlib
import io
import logging
import zipfile
from dataclasses import dataclass, field

import numpy as np

from bitnet_jax.errors import check_format_version
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

FILE = "reference.npz"
FORMAT_VERSION = 1


def key_of(tokens: np.ndarray, is_scored: np.ndarray) -> int:
    content = np.where(is_scored, tokens, ~tokens).astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


@dataclass
class ReferenceTable:
    model: str
    """Tells the reference from any other."""
    covers: str = ""
    """Names the batches that it is known to be complete for."""
    nats: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def read(folder: Location, model: str) -> "ReferenceTable | None":
        """None if the folder has none for this model."""
        if not (file := folder / FILE).exists():
            return None
        try:
            stored = dict(np.load(io.BytesIO(file.read()), allow_pickle=False))
            version, own, covers = (stored[name].item() for name in ("format_version", "model", "covers"))
            nats = dict(zip(stored["keys"].tolist(), stored["nats"].tolist(), strict=True))
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError):
            log.warning(f"{file} is damaged, so it is computed again.")
            return None
        check_format_version(version, FORMAT_VERSION, file.url)
        return ReferenceTable(model, covers, nats) if own == model else None

    def write(self, folder: Location) -> None:
        keys, nats, content = np.array([*self.nats], np.uint64), np.array([*self.nats.values()]), io.BytesIO()
        np.savez(content, format_version=FORMAT_VERSION, model=self.model, covers=self.covers, keys=keys, nats=nats)
        (folder / FILE).write(content.getvalue())
