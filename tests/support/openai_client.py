"""The official OpenAI client, connected to a scripted server."""

import openai


def connect(server, **options):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0, **options)


def prompt_text(server):
    return server.tokenizer.decode(server.engine.submitted[-1].prompt, skip_special_tokens=False)
