"""Constraints, and a real grammar process that compiles them."""

import asyncio
import json
import re

import jsonschema
from msgspec.structs import replace

from server.frontend.grammar.client import GrammarProcess
from server.frontend.grammar.constraint import Constraint, json_schema
from server.frontend.text.tokenizer import load_tokenizer
from tests.support import engine

PATTERN = r"[a-f]{20,30}-\d{9}(é|ß)"
SCHEMA = {
    "type": "object",
    "properties": {"id": {"enum": [1, 22]}, "tag": {"type": "string", "maxLength": 5}},
    "required": ["id", "tag"],
    "additionalProperties": False,
}


def ebnf(source):
    return Constraint("ebnf", source, "key")


class Grammars:
    def __init__(self, folder, plan):
        self.tokenizer = load_tokenizer(folder, folder, None)
        self.ends = tuple(self.tokenizer.end_token_ids)
        self.runner = asyncio.Runner()

        async def start():
            return GrammarProcess(self.tokenizer, plan.config.vocab_size)

        self.process = self.runner.run(start())
        self.regex = self.compile(Constraint("regex", PATTERN, "regex"))
        self.schema = self.compile(json_schema(SCHEMA, "json_schema"))

    def compile(self, constraint):
        return self.runner.run(self.process.compile(constraint))

    def request(self, id, grammar, **sampling):
        defaults = {"temperature": 1, "seed": id, "max_new_tokens": 200 if grammar else 30}
        options = defaults | {"stop_token_ids": self.ends} | sampling
        return replace(engine.request(id, range(id, 5 * id + 3), **options), grammar=grammar)

    def mixed(self):
        """Each way of sampling, under each grammar and under none."""
        ways = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.8, "repetition_penalty": 1.3}]
        pairs = [(way, grammar) for way in ways for grammar in (self.regex, self.schema, None)]
        return [self.request(id, grammar, **way) for id, (way, grammar) in enumerate(pairs)]

    def check(self, request, outputs):
        text = self.tokenizer.decode([output.token for output in outputs])
        if request.grammar is not None:
            assert outputs[-1].finish == "stop"
        if request.grammar is self.regex:
            assert re.fullmatch(PATTERN, text)
        elif request.grammar is self.schema:
            jsonschema.validate(json.loads(text), SCHEMA)

    def close(self):
        self.process.close()
        self.runner.close()
