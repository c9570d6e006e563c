"""Building the C kernels: with no warning, for Arm, under a sanitizer, and by pip."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import setup
from server.platforms.cpu import library
from tests.support.process import ServerProcess, run_command

ROOT = Path(__file__).parents[3]
SOURCES = sorted((ROOT / setup.SOURCES).glob("*.c"))
STRICT = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
QUICK = "-Og"  # a tenth of the time of -O3, which CI's own install is built with


def build(compiler, folder, instruction_set, *flags):
    flags = [*setup.FLAGS, *setup.INSTRUCTION_SETS[instruction_set], *STRICT, QUICK, *flags]
    output = folder / f"kernels_{instruction_set}.abi3.so"
    subprocess.run(
        [compiler, "-shared", "-fPIC", *flags, *SOURCES, "-lm", "-o", output], check=True
    )
    return output


def built_in(folder):
    return {path.name.split(".")[0].removeprefix("kernels_") for path in folder.glob("*.so")}


def test_this_install_has_every_instruction_set():
    """A failed build is silently omitted, so this is the test that catches CI's -Werror."""
    assert built_in(library.FOLDER) == set(setup.INSTRUCTION_SETS)


def test_the_plain_build_cross_compiles_for_arm(tmp_path):
    compiler = shutil.which("aarch64-linux-gnu-gcc")
    if compiler is None and "CI" not in os.environ:
        pytest.skip("needs aarch64-linux-gnu-gcc")
    machine = build(compiler, tmp_path, "plain").read_bytes()[18:20]
    assert int.from_bytes(machine, "little") == 183  # ELF's number for it


@pytest.mark.exhaustive
def test_the_kernels_tests_pass_under_address_sanitizer(tmp_path):
    best = library.usable_instruction_sets()[-1]
    shutil.copy(library.FOLDER / "kernels_plain.abi3.so", tmp_path)
    build("gcc", tmp_path, best, "-g1", "-fsanitize=address")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {
        "KERNELS_UNDER_TEST": str(tmp_path),
        "LD_PRELOAD": runtime,
        # Python leaks by design, and one test expects an allocation to fail.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    tests = [
        Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "packed", "buffer")
    ]
    options = ["-q", "-s", "-p", "no:cacheprovider", "-k", best]
    command = [sys.executable, "-m", "pytest", *options, *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source, dist = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("dist")
    for name in ("launcher", "server"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    script = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, dist], cwd=source, check=True)
    return next(dist.iterdir())


def install(sdist, folder, **environment):
    """Build and unpack a wheel. Return its name, and the command that runs its server."""
    options = ["--verbose", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, sdist]
    subprocess.run(pip, env=os.environ | environment, check=True)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    return wheel.name, ["env", f"--chdir={folder}", sys.executable, "-m", "launcher"]


@pytest.mark.exhaustive
def test_pip_builds_every_instruction_set_from_the_sdist(sdist, tmp_path, tiny_folder):
    compiler = tmp_path / "cc"  # setup.py's flags would come after any in CFLAGS, and win
    compiler.write_text(f'#!/bin/sh\nexec gcc "$@" {QUICK}\n')
    compiler.chmod(0o755)
    name, command = install(sdist, tmp_path, CC=str(compiler))
    assert "-cp311-abi3-linux_" in name
    assert built_in(tmp_path / "server/platforms/cpu") == set(setup.INSTRUCTION_SETS)
    with ServerProcess(tiny_folder, "--device", "cpu", command=command) as server:
        server.wait_ready().generate("Hello")
        maps, log = Path(f"/proc/{server.ranks()[0].pid}/maps").read_text(), server.log
    best = library.usable_instruction_sets()[-1]
    assert f"Kernels: {best}; threads: " in log
    assert f"{tmp_path}/server/platforms/cpu/kernels_{best}.abi3.so" in maps


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in setup.INSTRUCTION_SETS, reason="needs several instruction sets")
def test_an_old_compiler_builds_the_instruction_sets_that_it_knows(sdist, tmp_path, capfd):
    # This checks which builds are kept. CI's install compiles the sources, so skip their contents.
    compiler, empty = tmp_path / "cc", tmp_path / "empty.c"
    empty.touch()
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *-mavx512f*) exit 1; esac\n'
        f'for word; do shift; case "$word" in *.c) word={empty}; esac; set -- "$@" "$word"; done\n'
        'exec gcc "$@"\n'
    )
    compiler.chmod(0o755)
    install(sdist, tmp_path, CC=str(compiler))
    assert built_in(tmp_path / "server/platforms/cpu") == {"plain", "avx2"}
    output = "".join(capfd.readouterr())
    assert f"CPU kernels: [{2 * len(SOURCES)}/{4 * len(SOURCES)}] " in output
    assert "CPU kernels: avx512 is left out" in output


def test_with_no_compiler_it_installs_serves_and_says_so_once(sdist, tmp_path, tiny_folder):
    _, command = install(sdist, tmp_path, CC="no-such-compiler")
    with ServerProcess(tiny_folder, "--device", "cpu", "--tp", 2, command=command) as server:
        assert len(server.wait_settled().generate("Hello", ignore_eos=True)["output_ids"]) == 8
        assert server.log.count("Install a C compiler") == 1


def test_an_instruction_set_that_cannot_run_is_refused(tiny_folder):
    forced = {library.INSTRUCTION_SET_VARIABLE: "sve"}
    result = run_command(tiny_folder, "--device", "cpu", "--port", 0, env=forced)
    assert result.returncode == 1
    assert (
        "is 'sve', but the kernels that this install can run on this CPU are: plain"
        in result.stderr
    )
