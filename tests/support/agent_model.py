"""A real, tiny Llama that takes an agent through fixed steps, with Qwen3.5's template rules.

The reply of each step is three tokens: a thought, the step's label, and a call or an answer. One
attention head finds the highest label in the prompt, and starts the reply of the next step.
"""

import json
from itertools import pairwise, product
from string import ascii_lowercase

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.speller import save_one_layer

# As in Qwen3.5: only the first message may be a system message, the tools come before its text,
# calls are XML, the prompt opens <think>, and reasoning before the last user message is dropped.
TEMPLATE = r"""
{%- set system = messages[0].content | trim if messages[0].role == "system" else "" %}
{%- set queries = namespace(last=-1) %}
{%- for message in messages %}
  {%- if message.role == "system" and not loop.first %}
    {{- raise_exception("A system message must come first.") }}
  {%- elif message.role == "user" %}
    {%- set text = message.content | trim %}
    {%- if not (text.startswith("<tool_response>") and text.endswith("</tool_response>")) %}
      {%- set queries.last = loop.index0 %}
    {%- endif %}
  {%- endif %}
{%- endfor %}
{%- if queries.last < 0 %}{{ raise_exception("The chat has no user message.") }}{% endif %}
{%- if tools or system %}
  {{- "<|im_start|>system\n" }}
  {%- for tool in tools or [] %}{{ tool | tojson }}{{ "\n" }}{% endfor %}
  {{- system + "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages %}
  {%- set text = message.content | trim %}
  {%- if message.role == "user" %}
    {{- "<|im_start|>user\n" + text + "<|im_end|>\n" }}
  {%- elif message.role == "tool" %}
    {{- "<|im_start|>user\n<tool_response>\n" + text + "\n</tool_response><|im_end|>\n" }}
  {%- elif message.role == "assistant" %}
    {{- "<|im_start|>assistant\n" }}
    {%- if loop.index0 > queries.last %}
      {{- "<think>\n" + (message.reasoning_content or "") | trim + "\n</think>\n\n" }}
    {%- endif %}
    {{- text }}
    {%- for call in message.tool_calls or [] %}
      {{- "\n" if not loop.first else "\n\n" if text else "" }}
      {{- "<tool_call>\n<function=" + call.function.name + ">\n" }}
      {%- for key, value in call.function.arguments | items %}
        {{- "<parameter=" + key + ">\n" }}
        {{- value if value is string else value | tojson }}
        {{- "\n</parameter>\n" }}
      {%- endfor %}
      {{- "</function>\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
  {%- elif message.role != "system" %}
    {{- raise_exception("The role is unknown.") }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\n<think>\n" }}
  {{- "\n</think>\n\n" if enable_thinking is false else "" }}
{%- endif %}"""

_WIDTH = 64
_ALWAYS, _FIRST_STEP, _FIRST_STATE = 0, 1, 16  # hidden dimensions
_SLOWEST = _WIDTH // 2 - 1  # RoPE barely turns this dimension of the head.


def xml_call(name, **arguments):
    values = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def save_agent_model(folder, steps):
    """Save a model whose replies end with each of `steps` in turn, and return the folder."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = list(product(ascii_lowercase + "Ġ", ascii_lowercase))  # These halve the prompts.
    pieces = [*sorted(byte_level.alphabet()), *map("".join, merges)]
    replies = [
        [f"Thought {index}.\n</think>\n\n", f"[step-{index}]", f"\n\n{step}"]
        for index, step in enumerate(steps)
    ]
    replies = [[byte_level.pre_tokenize_str(text)[0][0] for text in reply] for reply in replies]
    pieces += [piece for reply in replies for piece in reply]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_tokens([label for _, label, _ in replies])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    end = tokenizer.token_to_id("<|im_end|>")

    embedding, head = np.zeros((2, tokenizer.get_vocab_size(), _WIDTH), np.float32)
    q, k, v, o = attention = np.zeros((4, _WIDTH, _WIDTH), np.float32)
    embedding[:, _ALWAYS] = q[_SLOWEST, _ALWAYS] = 1
    for index, reply in enumerate(replies):
        chain, first_state = [*map(tokenizer.token_to_id, reply), end], _FIRST_STATE + 3 * index
        for state, (token, following) in enumerate(pairwise(chain), start=first_state):
            embedding[token, state], head[following, state] = 1, 40
        head[chain[0], _FIRST_STEP + index if index else _ALWAYS] = 20 if index else 10
        label_state = first_state + 1
        k[_SLOWEST, label_state], v[index, label_state] = 8 * (index + 1), 1
        o[_FIRST_STEP + index + 1, index] = (2 / _WIDTH) ** 0.5  # undoes the norm of two ones

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_one_layer(
        folder,
        embedding,
        attention,
        head,
        end,
        num_attention_heads=1,
        max_position_embeddings=2**17,
    )
    return folder
