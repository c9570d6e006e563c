"""Checks of a weight file's first bytes, shared by the safetensors and pickle readers."""

from collections.abc import Callable

from launcher.checkpoint.plan import WeightFile
from server.errors import LaunchError

FETCH_AGAIN = "Download or copy it again."

Head = Callable[[int], bytes]  # reads that many bytes from the start of the file


def check_is_weight_file(file: WeightFile, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise LaunchError(
            f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )
    if len(content) < 8:
        raise truncated_error(file, 8)


def truncated_error(file: WeightFile, needed: int) -> LaunchError:
    return LaunchError(
        f"{file.path} is truncated: it has {file.size} bytes and needs at least {needed}. "
        f"{FETCH_AGAIN}"
    )
