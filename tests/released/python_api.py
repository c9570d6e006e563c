"""Prints the signatures of the Python API and the shapes of an Engine's replies.

surface.py runs this as a script, so that it can import `launcher` from another checkout.
"""

import inspect
import sys

from json_keys import keys

import launcher


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"python {name}(**)"
        elif parameter.name != "self":
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"python {name}({parameter.name}{default}){where}"


def signatures():
    for name in launcher.__all__:
        item = getattr(launcher, name)
        if isinstance(item, type) and issubclass(item, Exception):
            yield f"python {name} exception"
            for base in (launcher.LaunchError, ValueError):
                if item is not base and issubclass(item, base):
                    yield f"python {name} is a {base.__name__}"
        else:
            yield from parameters(name, item)
    for name, method in inspect.getmembers(launcher.Engine, inspect.isfunction):
        if not name.startswith("_"):
            yield f"python Engine.{name}"
            yield from parameters(f"Engine.{name}", method)


def engine_replies(folder, adapter):
    sampling, chat = {"max_new_tokens": 2, "ignore_eos": True}, [{"role": "user", "content": "Hi"}]
    with launcher.Engine(folder, device="cpu", enable_lora=True) as engine:
        replies = {
            "generate": engine.generate("Hi", sampling, return_logprob=True),
            "generate list": engine.generate(["Hi", [1, 2]], sampling, progress_bar=False),
            "chat": engine.chat(chat, sampling),
            "chat list": engine.chat([chat], sampling, progress_bar=False),
            "load_lora_adapter": engine.load_lora_adapter("tuned", adapter),
            "unload_lora_adapter": engine.unload_lora_adapter("tuned"),
            "update_weights_from_disk": engine.update_weights_from_disk(folder),
            "release_memory_occupation": engine.release_memory_occupation(),
            "resume_memory_occupation": engine.resume_memory_occupation(),
        }
        try:
            engine.generate([""], progress_bar=False)
        except launcher.RequestError as error:
            replies["RequestError"] = {"index": error.index, "finished": len(error.replies)}
    for name, reply in replies.items():
        yield from (f"python reply of {name} {key}" for key in keys(reply))


if __name__ == "__main__":
    print(*signatures(), *engine_replies(*sys.argv[1:]), sep="\n")
