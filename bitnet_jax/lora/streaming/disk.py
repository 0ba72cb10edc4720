"""Reading a store's layers, bypassing the page cache where the file system allows."""

import fcntl
import hashlib
import io
import logging
import os
import time
from pathlib import Path

import numpy as np

from bitnet_jax.config import StreamingConfig
from bitnet_jax.errors import InputError, LayerReadError
from bitnet_jax.lora.streaming.layout import PAGE_BYTES, page_aligned
from bitnet_jax.lora.streaming.store import Store

log = logging.getLogger(__name__)


class DiskReader:
    """Each drive is read by one thread."""

    def __init__(self, store: Store, config: StreamingConfig) -> None:
        self._store, self._config = store, config
        self._verified: dict[int, tuple[int, int]] = {}
        used = range(min(len(store.folders), len(store.checksums)))
        self._direct = [config.io != "buffered" and self._try_direct(store.path(drive)) for drive in used]

    @property
    def io(self) -> str:
        return "direct" if all(self._direct) else "mixed" if any(self._direct) else "buffered"

    def read(self, layer: int, buffer: np.ndarray) -> np.ndarray:
        """Fill `buffer`. Its checksum is checked on the first read, and again if the file has changed."""
        store, began = self._store, time.perf_counter()
        try:
            with _open(store.path(layer), self._direct[layer % len(store.folders)]) as file:
                filled = 0
                while filled < len(buffer):
                    if not (count := file.readinto(buffer[filled:].data)):
                        raise LayerReadError(store.problem(layer, "is damaged: it is cut short"))
                    filled += count
                status = os.fstat(file.fileno())
        except OSError as error:
            raise LayerReadError(store.problem(layer, f"can't be read ({error.strerror})")) from error
        version = status.st_ino, status.st_ctime_ns
        if self._config.verify == "always" or self._verified.get(layer) != version:
            if hashlib.sha256(buffer.data).hexdigest() != store.checksums[layer]:
                raise LayerReadError(store.problem(layer, "is damaged: its checksum is wrong"))
            self._verified[layer] = version
        if rate := self._config.simulated_mb_per_second:
            time.sleep(max(began + len(buffer) / (1e6 * rate) - time.perf_counter(), 0))
        return buffer

    def _try_direct(self, path: Path) -> bool:
        try:
            with _open(path, direct=True) as file:
                file.readinto(page_aligned(PAGE_BYTES).data)
        except OSError as error:
            reason = f"The file system of {path.parent} has no direct I/O ({error.strerror})"
            if self._config.io == "direct":
                raise InputError(f"{reason}. Set streaming.io=auto, or name another folder.") from error
            log.warning("%s, so its layers are read through the page cache.", reason)
            return False
        return True


def _open(path: Path, direct: bool) -> io.FileIO:
    extra_flags = getattr(os, "O_DIRECT", 0) if direct else 0
    file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra_flags))
    if direct and hasattr(fcntl, "F_NOCACHE"):  # macOS's equivalent of O_DIRECT.
        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
    return file
