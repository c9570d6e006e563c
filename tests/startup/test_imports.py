"""Every import on the start-up path costs the headline."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.process import ServerProcess, run_command, wait_for

ROOT = Path(__file__).parents[2]
NEVER = {"transformers", "huggingface_hub", "filelock", "yaml", "rich", "httpx", "safetensors"}
NEVER |= {"launcher.checkpoint.streaming", "launcher.checkpoint.sources.remote", "obstore"}
NEVER |= {"llguidance", "launcher.batch", "sqlite3"}


def test_only_the_wiring_knows_the_whole_settings():
    paths = [path for package in ("launcher", "server") for path in (ROOT / package).rglob("*.py")]
    pattern = r"^ *(from|import) .*\b(Settings|launcher\.(settings|wiring|boot))\b"
    users = {
        str(path.relative_to(ROOT / "launcher"))
        for path in paths
        if path.parent.name != "settings" and re.search(pattern, path.read_text(), re.MULTILINE)
    }
    entry_points = {"__init__.py", "api.py", "cli.py", "engine.py", "batch/command.py"}
    assert users == entry_points | {"boot.py", "wiring.py"}


def test_nothing_heavy_is_imported_before_the_ranks_are_spawned():
    script = "import sys, launcher.cli, launcher.boot; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "launcher.ipc.spawn" in modules
    assert not modules & (NEVER | {"asyncio", "logging", "msgspec", "pydantic", "torch"})


def test_a_rank_imports_none_of_the_fronts_modules():
    script = "import sys, launcher.worker.__main__, launcher.worker.loop; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "launcher.worker.loaded_model" in modules
    assert not modules & (NEVER | {"launcher.settings", "asyncio", "subprocess", "tokenizers"})


def test_the_front_can_check_a_pickle_without_torch():
    script = "import sys, launcher.checkpoint.formats.pickle; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_only_the_platforms_know_which_device_it_is():
    asks = re.compile(
        r'"(cuda|cpu)"\s*[=!]=|[=!]=\s*"(cuda|cpu)"|\.is_(cuda|cpu)|torch\.cuda|platforms\.c(pu|uda)'
    )
    sources = [*(ROOT / "launcher").rglob("*.py"), *(ROOT / "server").rglob("*.py")]
    outside = [path for path in sources if "platforms" not in path.parts]
    assert [path for path in outside if asks.search(path.read_text())] == []


def imported(log):
    return set(re.findall(r"^import time: .*\| +(\S+)$", log, re.MULTILINE))


def test_help_imports_nothing_heavy():
    result = run_command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--startup-weight-load-mode" in result.stdout
    assert "launcher.settings.flags" in imported(result.stderr)
    assert not imported(result.stderr) & (NEVER | {"asyncio", "msgspec", "pydantic", "torch"})


def test_a_dry_run_needs_no_torch(tiny_folder):
    result = run_command(tiny_folder, "--dry-run", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.returncode, "Mode: " in result.stdout) == (0, True)
    assert not imported(result.stderr) & (NEVER | {"torch", "numpy", "fastapi", "uvicorn"})


def test_no_heavy_module_is_on_the_way_to_the_first_token(tiny_folder):
    with ServerProcess(tiny_folder, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        server.wait_ready().generate("Hello")
        modules = imported(server.log)
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert {"server.platforms.cpu.kernels", "fastapi"} <= modules
    assert not modules & (NEVER | {"torch", "numpy"})
    assert not [
        name for name in modules if re.search("qwen|fp8|int4|packed$|prefixes|xxhash", name)
    ]
    of_adapters = r"(server|launcher)\.(?!settings).*(lora|adapters)"
    assert not [name for name in modules if re.match(of_adapters, name)]
    assert not modules & {
        "opentelemetry.sdk",
        "launcher.lifecycle.tracing",
        "server.http.certificates",
    }
    assert not modules & {"launcher.cluster.multi_node", "launcher.worker.nodes"}
    assert not [name for name in modules if re.match(r"(server|launcher)\..*(pooling|task$)", name)]


def test_the_first_token_imports_no_library_and_no_handler_that_it_does_not_need(tiny_folder):
    with ServerProcess(tiny_folder, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        wait_for(server.startup)
        reply = server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})
        modules = imported(server.log)
    assert reply.status_code == 200
    handlers = {name.rpartition(".")[2] for name in modules if ".http.protocols." in name}
    assert handlers <= {"completions", "openai"}
    assert not [name for name in modules if re.search(r"\.(parsers|grammar\.client)", name)]
    packages = {name.partition(".")[0] for name in modules}
    assert not packages & (NEVER | {"prometheus_client", "websockets", "uvloop", "h11", "argparse"})
    # Each module costs time, and on a new node a disk read. This counts the rank's too.
    assert sum(name.startswith(("launcher.", "server.")) for name in modules) <= 230


def test_the_vocabularys_child_imports_only_what_loads_a_vocabulary():
    script = "import sys, server.frontend.text.vocabulary.proxy_process; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "tokenizers" in modules
    assert not modules & (NEVER | {"jinja2", "asyncio", "pydantic", "launcher", "subprocess"})


def test_a_signal_is_not_lost_in_an_import_that_swallows_exceptions(tiny_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import contextlib, signal, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'msgspec':\n"
        "        with contextlib.suppress(BaseException):\n"
        "            signal.raise_signal(signal.SIGTERM)\n"
        "sys.addaudithook(hook)\n"
    )
    result = run_command(tiny_folder, "--port", 0, env={"PYTHONPATH": str(tmp_path)}, timeout=60)
    assert (result.returncode, "Ready in" in result.stderr) == (0, False)
