"""One process at a time in a run folder.

Every run holds a lease: a file that names its process, is renewed while it trains, and expires if it isn't. That works
between machines, on any storage. In a local or mounted folder the run also holds the kernel's lock, which tells the
next process on the same machine at once whether the lease's holder is still alive.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from bitnet_jax.errors import BitnetError, InputError
from bitnet_jax.system.files import explain_write_errors, file_lock, remove, temporary_beside
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEASE_FILE = "lease.json"
RENEW_SECONDS = 15.0
EXPIRY_SECONDS = 90.0
SETTLE_SECONDS = 1.0

Holder = dict[str, Any]
"""The content of a lease."""


class Lock:
    """Holds nothing. It is for the hosts that don't write the run folder."""

    def check(self) -> None:
        """Raise if the folder is known to have been taken over. Touches no file."""

    def confirm(self) -> None:
        """Like `check`, but reads the lease. Call it just before a write that matters."""


@contextmanager
def lock_run(root: Location, *, force_lease: bool = False, take_over: bool = False) -> Iterator[Lock]:
    """`force_lease` leaves the kernel's lock out, and relies on the lease alone."""
    with ExitStack() as held:
        kernel_lock = None
        if path := root.local:
            held.enter_context(_folder(path))
            busy = f"{path} is locked: another process is training there. Stop it, or set another run.dir."
            lock = file_lock(path, if_busy=busy, wait=False, if_unsupported="The run's lease alone guards it.")
            if not force_lease and held.enter_context(lock):
                kernel_lock = f"{_boot()} {path.stat().st_dev}"
        yield held.enter_context(Lease(root / LEASE_FILE, kernel_lock).hold(take_over))


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Create the folder, and remove it again if the run is refused before it writes anything."""
    is_new = not path.exists()
    with explain_write_errors(f"the run folder {path}", "choose another run.dir"):
        path.mkdir(parents=True, exist_ok=True)
    original = path.stat()
    try:
        yield
    finally:
        # Only the folder itself: a parent may be about to receive another process's run.
        with suppress(OSError):
            if is_new:
                path.rmdir()
        # If it was renamed during a save, the rest of that save has gone to a new folder of the old name.
        with suppress(OSError):
            if not os.path.samestat(original, path.stat()) and [*path.iterdir()] == [path / "checkpoints"]:
                remove(path)


class Lease(Lock):
    def __init__(self, file: Location, kernel_lock: str | None) -> None:
        """`kernel_lock` names the kernel and the file system on which this process has locked the folder."""
        self.file, self._kernel_lock = file, kernel_lock
        self._token = uuid.uuid4().hex
        self._lost: str | None = None
        """How the lease was lost, if it was."""

    @contextmanager
    def hold(self, take_over: bool) -> Iterator["Lease"]:
        if not self._create():
            self._replace(take_over)
        released = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(released,), name="lease", daemon=True)
        renewer.start()
        try:
            yield self
        finally:
            released.set()
            renewer.join()
            with suppress(BitnetError, OSError):
                self.confirm()
                self.file.remove()

    def check(self) -> None:
        if self._lost:
            raise BitnetError(f"{self._lost} This process stops without saving.")

    def confirm(self) -> None:
        holder = self._read()
        if holder is None:  # A process that took the run over and then ended has removed the lease.
            self._lost = self._lost or (
                f"{self.file} is gone: its folder was renamed, moved or deleted, or another process took the run "
                "over. To go on from the last checkpoint, set run.dir to where the folder is now."
            )
        elif holder["token"] != self._token:
            self._lost = f"The run was taken over by {_describe(holder)}."
        self.check()

    def _create(self) -> bool:
        """Create the lease with a hard link, which only one process can do. False if it exists or links don't."""
        if self.file.local is None:
            return False
        draft = Location(str(temporary_beside(self.file.local)))
        self._write(draft)
        try:
            self.file.local.hardlink_to(draft.url)
        except OSError:
            return False
        finally:
            draft.remove()
        return True

    def _replace(self, take_over: bool) -> None:
        holder = self._read()
        self._refuse_if_live(holder, take_over)
        # Other machines still respect an unexpired lease, and the kernel's lock keeps out this machine's processes.
        is_uncontested = holder and self._had_our_kernel_lock(holder) and _age(holder) < EXPIRY_SECONDS - SETTLE_SECONDS
        self._write(self.file)
        if not is_uncontested:
            # Two processes may have found the folder free at the same time. The later writer wins.
            time.sleep(SETTLE_SECONDS)
            self._refuse_if_live(self._read(), take_over=False)

    def _refuse_if_live(self, holder: Holder | None, take_over: bool) -> None:
        if holder is None or holder["token"] == self._token or self._is_gone(holder):
            return
        if not take_over:
            raise InputError(
                f"The run is locked: {_describe(holder)} renewed {self.file} {_age(holder):.0f} s ago. If that process "
                f"is gone, wait {EXPIRY_SECONDS - _age(holder):.0f} s for its lease to expire, or pass "
                "run.take_over=true."
            )
        log.warning("Taking the run over from %s, which stops when it notices.", _describe(holder))

    def _is_gone(self, holder: Holder) -> bool:
        has_rebooted = holder["host"] == socket.gethostname() and _age(holder) > time.monotonic()
        has_exited = holder["machine"] == _machine() and not _is_alive(holder["pid"])
        return _age(holder) > EXPIRY_SECONDS or self._had_our_kernel_lock(holder) or has_rebooted or has_exited

    def _had_our_kernel_lock(self, holder: Holder) -> bool:
        return self._kernel_lock is not None and holder.get("kernel_lock") == self._kernel_lock

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS) and not self._lost:
            try:
                self.confirm()
                self._write(self.file)
            except Exception as error:
                if not self._lost:
                    log.warning("Couldn't renew the run's lease; trying again shortly. %s", error)

    def _write(self, file: Location) -> None:
        owner = {"token": self._token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        file.write_json({**owner, "kernel_lock": self._kernel_lock, "renewed": time.time()}, FORMAT_VERSION)

    def _read(self) -> Holder | None:
        try:
            return self.file.read_json(FORMAT_VERSION)
        except FileNotFoundError:
            return None
        except InputError as error:
            raise InputError(f"Can't read the lease {self.file}. If nothing is training there, delete it.") from error


def _describe(holder: Holder) -> str:
    return f"process {holder['pid']} on {holder['host']}"


def _age(holder: Holder) -> float:
    return time.time() - holder["renewed"]


def _boot() -> str:
    """Names the running kernel, which containers on one machine share."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    with suppress(OSError):
        return f"{_boot()} {Path('/proc/self/ns/pid').readlink()}"
    return _boot()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
