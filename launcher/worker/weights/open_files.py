"""The weight files, held open: renaming or deleting one no longer matters, but writing does."""

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.plan import RemoteFile, WeightFile
from server.errors import LaunchError


class OpenFiles:
    def __init__(self, files: tuple[WeightFile, ...], spools: dict[int, str] | None = None) -> None:
        """`spools` are read in place of the files that are still being fetched."""
        self.files, self._spools = files, spools or {}
        self.descriptors: list[int] = []
        self._leased: set[int] = set()
        for index, file in enumerate(files):
            try:
                self.descriptors.append(os.open(self._spools.get(index, file.path), os.O_RDONLY))
            except OSError as error:
                raise LaunchError(f"Cannot read {file.path}: {error.strerror}.") from error
        self.check_unchanged()

    def __del__(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)

    def read_into(self, file: int, offset: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := os.preadv(self.descriptors[file], [buffer], offset)):
                raise OSError("the file ends too soon")
            buffer, offset = buffer[count:], offset + count

    def check_unchanged(self) -> None:
        for index, (file, descriptor) in enumerate(zip(self.files, self.descriptors, strict=True)):
            if index in self._spools or isinstance(file, RemoteFile):
                continue
            status = os.fstat(descriptor)
            changed = (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns)
            if changed and not self._keeps_writers_out(descriptor):  # as with `touch`
                raise LaunchError(
                    f"{file.path} changed while its weights were in use. "
                    "Write a new checkpoint to a new folder, or rename its files into place."
                )

    def take_leases(self) -> float:
        """Makes whoever opens a file to write wait. Returns for how many seconds, or 0 if not all.

        The kernel grants a lease only to the file's owner, on a local file system, and while no
        one has the file open to write.
        """
        leased = set()
        for descriptor in self.descriptors:
            with suppress(OSError):
                # The kernel's notice of a writer is SIGIO, which kills. SIGURG does nothing.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                leased.add(descriptor)
        self.check_unchanged()
        self._leased = leased
        with suppress(OSError):
            if len(leased) == len(self.descriptors):
                return float(Path("/proc/sys/fs/lease-break-time").read_text())
        return 0

    def writer_is_waiting(self) -> bool:
        return any(fcntl.fcntl(each, fcntl.F_GETLEASE) != fcntl.F_RDLCK for each in self._leased)

    def end_leases(self) -> None:
        for descriptor in self._leased:
            with suppress(BlockingIOError):  # the kernel has ended it, after a writer's wait
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._leased = set()

    def _keeps_writers_out(self, descriptor: int) -> bool:
        """F_GETLEASE cannot tell a lease that a writer waits for from one that has run out."""
        info = Path(f"/proc/self/fdinfo/{descriptor}")
        return descriptor in self._leased and "LEASE" in info.read_text()
