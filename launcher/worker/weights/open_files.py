"""Holds the weight files open for the readers. Renaming one is harmless, but writing is not."""

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.plan import RemoteFile, WeightFile
from server.errors import LaunchError


class OpenFiles:
    def __init__(
        self, files: tuple[WeightFile, ...], staging_paths: dict[int, str] | None = None
    ) -> None:
        """`staging_paths` are read in place of the files that are still downloading."""
        self.files, self._staging_paths = files, staging_paths or {}
        self.descriptors: list[int] = []
        self._leased: set[int] = set()
        for index, file in enumerate(files):
            path = self._staging_paths.get(index, file.path)
            try:
                self.descriptors.append(os.open(path, os.O_RDONLY))
            except OSError as error:
                raise LaunchError(f"Cannot read {file.path}: {error.strerror}.") from error
        self.check_unchanged()

    def __del__(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)

    def read(self, file: int, span: tuple[int, int]) -> bytes:
        start, stop = span
        if len(content := os.pread(self.descriptors[file], stop - start, start)) < stop - start:
            raise OSError("the file ends too soon")
        return content

    def read_into(self, file: int, offset: int, buffer: memoryview) -> None:
        while buffer:
            if not (count := os.preadv(self.descriptors[file], [buffer], offset)):
                raise OSError("the file ends too soon")
            buffer, offset = buffer[count:], offset + count

    def check_unchanged(self) -> None:
        for index in range(len(self.files)):
            self.check_file_unchanged(index)

    def check_file_unchanged(self, index: int) -> None:
        file, descriptor = self.files[index], self.descriptors[index]
        if index in self._staging_paths or isinstance(file, RemoteFile):
            return
        status = os.fstat(descriptor)
        changed = (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns)
        if changed and not self._keeps_writers_out(descriptor):  # `touch` changes only the time
            raise LaunchError(
                f"{file.path} changed while its weights were in use. "
                "Write a new checkpoint to a new folder, or rename its files into place."
            )

    def take_leases(self) -> float:
        """Block writers. Return the seconds for which a lease holds one, or 0 if one is missing.

        The kernel grants a lease only to the file's owner, on a local file system, and while no
        one has the file open for writing.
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
        return any(fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK for fd in self._leased)

    def end_leases(self) -> None:
        for descriptor in self._leased:
            with suppress(BlockingIOError):  # the kernel has ended it, after a writer's wait
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._leased = set()

    def _keeps_writers_out(self, descriptor: int) -> bool:
        """Read fdinfo, since F_GETLEASE cannot tell a contested lease from an expired one."""
        info = Path(f"/proc/self/fdinfo/{descriptor}")
        return descriptor in self._leased and "LEASE" in info.read_text()
