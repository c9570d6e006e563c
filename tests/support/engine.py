"""A rank's work inside the test's own process, which saves starting a server."""

import tempfile

import torch
from msgspec.structs import replace

from launcher.checkpoint.formats.pickle import describe
from launcher.checkpoint.resolve import resolve
from launcher.ipc.messages import RankConfig
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from launcher.worker.loaded_model import LoadedModel
from server.core.protocol import Sampling, Submit
from server.engine.batch import RESERVED_PAGES, Row
from server.engine.core import EngineCore
from server.engine.inputs import build_forward_batch
from server.engine.scheduler import Scheduler
from server.platforms.device import DeviceOptions, open_device
from tests.support.buffers import to_tensors
from tests.support.devices import TorchDevice

CONFIG = RankConfig(
    device="cpu",
    attention_backend="native",
    host_memory=8 << 30,
    max_running_requests=8,
    cuda_graph_max_bs=8,
    chunked_prefill_size=256,
)


def plan_for(folder, **settings):
    settings = Settings(model_path=str(folder), **{"cache_dir": tempfile.gettempdir()} | settings)
    checkpoint = resolve(checkpoint_options(settings))
    if checkpoint.weights.plan is None:
        checkpoint.weights.describe(
            [describe(file.path) for file in checkpoint.weights.undescribed]
        )
    return checkpoint.weights.plan


def cpu(*, asynchronous=False):
    """With `asynchronous`, the engine treats it as it does a GPU, and the bits are the CPU's."""
    device = open_device("cpu", DeviceOptions(CONFIG.attention_backend))
    device.is_asynchronous = asynchronous
    return device


def ignore_progress(done, total):
    pass


@torch.inference_mode()
def allocate(plan, *, on=None, mapped=False, lora=None, **config):
    """With placeholder weights, `on` a device if given. `config` has fields of `RankConfig`."""
    config = replace(CONFIG, **config)
    options = DeviceOptions(config.attention_backend, dequantize=config.dequantize)
    device = on or open_device(config.device, options)
    mapping = mapped if isinstance(mapped, str) else "always" if mapped else "never"
    return LoadedModel(plan, config, device, mapping=mapping, lora=lora)


@torch.inference_mode()
def verify(loaded):
    loaded.check_storage()
    assert loaded.check_values()


@torch.inference_mode()
def load(plan, **options):
    """A verified model."""
    loaded = allocate(plan, **options)
    loaded.capture()
    loaded.commit(plan, ignore_progress)
    verify(loaded)
    return loaded


def forward_batch(rows, runner=None):
    """Build the batch on the runner's device, or on the CPU."""
    return build_forward_batch(rows, runner.device if runner else TorchDevice())


def run_eagerly(runner, batch):
    return to_tensors(runner.run_eagerly(batch))


@torch.inference_mode()
def forward(loaded, tokens):
    """Row i is the distribution of the token after `tokens[: i + 1]`."""
    row = Row(list(tokens), 0, list(range(RESERVED_PAGES, RESERVED_PAGES + len(tokens) // 16 + 1)))
    runner = loaded.runner
    return run_eagerly(runner, forward_batch([row], runner)).log_softmax(-1).cpu()


def logprobs(folder, tokens, *, mapped=False, **settings):
    """`forward` on a checkpoint, loaded and verified under those `Settings`."""
    loaded = load(
        plan_for(folder, **settings),
        mapped=mapped,
        use_mmap=not settings.get("weight_loader_disable_mmap"),
        seed=settings.get("random_seed"),
    )
    return forward(loaded, tokens)


def scheduler_for(loaded, **options):
    defaults = {
        "max_running_requests": 8,
        "chunked_prefill_size": 256,
        "prefix_cache": True,
        "seed": 0,
    }
    defaults["state_slots"] = loaded.state_slots
    return Scheduler(loaded.allocation.kv_tokens // 16, **defaults | options)


def core_for(loaded, scheduler=None, **options):
    scheduler = scheduler or scheduler_for(loaded, **options)
    return EngineCore(scheduler, loaded.runner, run_ahead=loaded.runner.is_asynchronous)


def request(id, prompt, logprobs=0, prompt_logprobs_from=None, **sampling):
    return Submit(
        id=id,
        prompt=list(prompt),
        sampling=Sampling(**{"temperature": 0, "max_new_tokens": 8} | sampling),
        logprobs=logprobs,
        prompt_logprobs_from=prompt_logprobs_from,
    )


def generate(loaded, *requests, scheduler=None, **options):
    return run(core_for(loaded, scheduler, **options), requests)


@torch.inference_mode()
def run(core, requests):
    """Each request's outputs, all submitted together."""
    outputs = {request.id: [] for request in requests}
    for each in requests:
        core.scheduler.submit(each)
    while core.scheduler.has_work:
        for output in core.step() or ():
            outputs[output.id].append(output)
    return list(outputs.values())
