"""One process at a time in a run folder: a kernel lock on local disks, a renewed lease everywhere else."""

import fcntl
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
from bitnet_jax.runs.storage import Location

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LEASE_FILE = "lease.json"
RENEW_SECONDS = 15.0
EXPIRY_SECONDS = 90.0
SETTLE_SECONDS = 1.0

# A lock on these may succeed and still mean nothing to another machine.
_SHARED_FILE_SYSTEMS = ("fuse", "nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "9p", "virtiofs", "wekafs")


class Lock:
    """The kernel's lock needs no upkeep, and can't be lost."""

    def check(self) -> None:
        """Raise if the folder is known to have been taken over. Touches no file."""

    def confirm(self) -> None:
        """Like `check`, but asks the storage: for just before a write that matters."""


@contextmanager
def lock_run(root: Location, *, force_lease: bool = False, take_over: bool = False) -> Iterator[Lock]:
    with ExitStack() as held:
        lease = Lease(root / LEASE_FILE)
        needs_lease = True
        if root.local:
            held.enter_context(_folder(root.local))
            needs_lease = force_lease or is_shared(root.local) or not held.enter_context(_kernel_lock(root.local))
        lease.refuse_if_live(take_over)
        if needs_lease:
            yield held.enter_context(lease.hold())
        else:
            lease.file.remove()
            yield Lock()


def is_shared(path: Path, mounts: Path = Path("/proc/mounts")) -> bool:
    try:
        table = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
    except OSError:  # macOS keeps network shares and cloud drives in these.
        return path.is_relative_to("/Volumes") or "CloudStorage" in path.parts
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in table}
    return next((kinds[part] for part in (path, *path.parents) if part in kinds), "").startswith(_SHARED_FILE_SYSTEMS)


@contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Create the folder, and leave nothing behind if the run is refused before it writes."""
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create the run folder {path}: {error.strerror}. Choose another run.dir.") from error
    try:
        yield
    finally:
        # Only the folder itself: a parent may be about to receive another process's run.
        with suppress(OSError):
            if created:
                path.rmdir()


@contextmanager
def _kernel_lock(path: Path) -> Iterator[bool]:
    """Lock the folder itself, until this process ends in any way. Yields whether the file system could."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            raise InputError(
                f"{path} is locked: another process on this machine is training there. Stop it, or set another run.dir."
            ) from None
        except OSError as error:
            log.info("%s can't be locked (%s), so the run holds a lease.", path, error.strerror)
            locked = False
        yield locked
    finally:
        os.close(descriptor)


class Lease(Lock):
    def __init__(self, file: Location) -> None:
        self.file = file
        self._token = uuid.uuid4().hex
        self._lost_to: str | None = None

    def refuse_if_live(self, take_over: bool) -> None:
        holder = self._read()
        if holder is None or holder["token"] == self._token:
            return
        age = time.time() - holder["renewed"]
        if age > EXPIRY_SECONDS or (holder["machine"] == _machine() and not _is_alive(holder["pid"])):
            return
        if not take_over:
            raise InputError(
                f"The run is locked: {_describe(holder)} renewed {self.file} {age:.0f} s ago. If that process is "
                f"gone, wait {EXPIRY_SECONDS - age:.0f} s for its lease to expire, or pass run.take_over=true."
            )
        log.warning("Taking the run over from %s, which stops when it notices.", _describe(holder))

    @contextmanager
    def hold(self) -> Iterator["Lease"]:
        self._write()
        # Of two processes that found the folder free together, the later writer wins.
        time.sleep(SETTLE_SECONDS)
        self.refuse_if_live(take_over=False)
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
        if self._lost_to:
            raise BitnetError(f"The run was taken over by {self._lost_to}. This process stops without saving.")

    def confirm(self) -> None:
        holder = self._read()
        if holder is None:  # A successor that has come and gone leaves no lease.
            self._lost_to = self._lost_to or f"another process, or {self.file} was deleted"
        elif holder["token"] != self._token:
            self._lost_to = _describe(holder)
        self.check()

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS) and not self._lost_to:
            try:
                self.confirm()
                self._write()
            except Exception as error:
                if not self._lost_to:
                    log.warning("Couldn't renew the run's lease; trying again shortly. %s", error)

    def _write(self) -> None:
        owner = {"token": self._token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self.file.write_json({**owner, "renewed": time.time()}, FORMAT_VERSION)

    def _read(self) -> dict[str, Any] | None:
        try:
            return self.file.read_json(FORMAT_VERSION)
        except FileNotFoundError:
            return None
        except InputError as error:
            raise InputError(f"Can't read the lease {self.file}. If nothing is training there, delete it.") from error


def _describe(holder: dict[str, Any]) -> str:
    return f"process {holder['pid']} on {holder['host']}"


def _machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
