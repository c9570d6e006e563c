"""Describes the shape of a JSON value, for surface.py and python_api.py."""


def keys(value, path=""):
    """Yield the path of each value in a reply, and that path with the value's JSON type."""
    if isinstance(value, dict):
        if not path.endswith("logprobs.top_logprobs[]"):  # whose keys are tokens
            for key, child in value.items():
                yield from keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from keys(child, f"{path}[]")
    else:
        kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
        yield path
        if value is not None:
            yield f"{path}: {kinds[type(value)]}"
