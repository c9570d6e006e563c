"""A real, tiny Llama whose weights spell fixed replies, for tests that need a model to call tools.

Every piece of a reply is a token of its own that leads to the next, and the template's last token
picks the reply:

| The chat                                               | The reply                             |
|--------------------------------------------------------|---------------------------------------|
| has tools, and does not end with a tool's result       | calls `weather` with `ARGUMENTS`      |
| ends with a result, and has a tool named final_result  | calls `final_result` with `ANSWER`    |
| any other                                              | `ANSWER`, as JSON text                |

With `enable_thinking`, `THOUGHT` comes first, in think tags.

A grammar forces text a byte at a time, which breaks the chain. Standing preferences then give the
same values, and end whatever other JSON the grammar asks for.
"""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ARGUMENTS = {"city": "Paris"}
ANSWER = {"city": "Paris", "sky": "sunny"}
THOUGHT = "Let me see."

TEMPLATE = """\
{% if tools %}<|system|>Answer with <tool_call>JSON</tool_call>. {{ tools | tojson }}</s>{% endif %}
{% for m in messages %}<|{{ m.role }}|>{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}
{% if add_generation_prompt %}
{% set names = (tools or []) | map(attribute="function.name") | list %}
{% set has_result = messages[-1].role == "tool" %}
<|assistant|><|{{ "think_" if enable_thinking }}
{%- if names and not has_result %}call
{%- elif "final_result" in names %}final
{%- else %}answer{% endif %}|>
{%- endif %}"""

_WIDTH = 256
_ALWAYS, _IS_CALL_CUE, _FOLLOWS_CALL_CUE, _FIRST_STATE = range(4)  # hidden dimensions
_PIECE = re.compile(r"</?\w+>|\w+|.", re.DOTALL)


def _call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_speller(folder):
    """Takes no torch and no transformers. Returns the folder."""
    folder = Path(folder)
    replies = {
        "call": _call("weather", ARGUMENTS),
        "final": _call("final_result", ANSWER),
        "answer": json.dumps(ANSWER),
    }
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {char: at for at, char in enumerate(sorted(byte_level.alphabet()))}

    def spell(text):
        """A token for each piece. One whose spelling is taken joins the next, until it is new."""
        tokens, piece = [], ""
        for part in _PIECE.findall(text):
            piece += byte_level.pre_tokenize_str(part)[0][0]
            if piece not in vocabulary:
                tokens.append(vocabulary.setdefault(piece, len(vocabulary)))
                piece = ""
        return tokens, piece

    chains = {}
    for cue, reply in replies.items():
        chains[f"<|{cue}|>"] = _spell_whole(reply, spell, vocabulary)
    for cue, reply in replies.items():
        thought = f"<think>\n{THOUGHT}\n</think>\n\n"
        chains[f"<|think_{cue}|>"] = _spell_whole(thought + reply, spell, vocabulary)

    # A grammar frees the last few bytes of a key, where a token could go on from them.
    values = [f'{key[-3:]}": "{value}"'.replace(" ", "Ġ") for key, value in ANSWER.items()]
    values = [vocabulary.setdefault(value, len(vocabulary)) for value in values]

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    tokenizer.add_special_tokens(["</s>", *roles, *chains])
    end, size = tokenizer.token_to_id("</s>"), tokenizer.get_vocab_size()

    embedding, head = np.zeros((2, size, _WIDTH), np.float32)
    embedding[:, _ALWAYS] = 1
    embedding[[tokenizer.token_to_id(cue) for cue in chains if "call" in cue], _IS_CALL_CUE] = 1
    for rank, token in enumerate([end, *values, *(vocabulary[char] for char in '"}]')]):
        head[token, _ALWAYS] = 16 - 2 * rank
    head[vocabulary["w"], _FOLLOWS_CALL_CUE], head[vocabulary["f"], _ALWAYS] = 4, 2  # the two tools
    head[vocabulary["{"], _ALWAYS] = 1.5  # or it might begin a thought, which it could never end
    links = [
        link
        for cue, chain in chains.items()
        for link in pairwise([tokenizer.token_to_id(cue), *chain, end])
    ]
    for state, (token, following) in enumerate(links, start=_FIRST_STATE):
        embedding[token, state], head[following, state] = 1, 20

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    _save_model(folder, embedding, head, end)
    return folder


def _spell_whole(text, spell, vocabulary):
    tokens, rest = spell(text)
    while rest:  # The end was taken too, so it joins the token before.
        tokens.pop()
        rest = vocabulary.popitem()[0] + rest
        if rest not in vocabulary:
            return [*tokens, vocabulary.setdefault(rest, len(vocabulary))]
    return tokens


def _save_model(folder, embedding, head, end):
    # One head looks back for a call's cue, in a dimension that RoPE barely turns.
    q, k, v, o = attention = np.zeros((4, _WIDTH, _WIDTH), np.float32)
    q[31, _ALWAYS], k[31, _IS_CALL_CUE], v[0, _IS_CALL_CUE] = 1, 4, 1
    o[_FOLLOWS_CALL_CUE, 0] = (3 / _WIDTH) ** 0.5  # undoes the norm of a cue's three ones
    save_one_layer(folder, embedding, attention, head, end)


def save_one_layer(folder, embedding, attention, head, end, **overrides):
    """Save a Llama with no MLP. `attention` holds the Q, K, V and O projections."""
    width = embedding.shape[1]
    square, ones = np.zeros((width, width), np.float32), np.ones(width, np.float32)
    layer = {
        **{f"self_attn.{name}_proj": w for name, w in zip("qkvo", attention, strict=True)},
        **{f"mlp.{name}_proj": square for name in ("gate", "up", "down")},
        "input_layernorm": ones,
        "post_attention_layernorm": ones,
    }
    weights = {f"model.layers.0.{name}.weight": value for name, value in layer.items()}
    weights |= {"model.embed_tokens.weight": embedding, "model.norm.weight": ones}
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(head),
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": 8192,
        "rope_theta": 1e9,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": end,
    }
    (folder / "config.json").write_text(json.dumps(config | overrides))
