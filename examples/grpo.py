"""Teaches SmolLM2 to answer in digits with GRPO. An `Engine` makes the rollouts.

    python examples/grpo.py [STEPS]

It needs torch and transformers. After each step, the new weights go to the engine from memory.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My favourite is", "The answer is"]
GROUP, TOKENS, LEARNING_RATE = 8, 4, 2e-4


def reward(text):
    return sum(character.isdigit() for character in text) / max(len(text), 1)


def roll_out(engine, prompts, seed):
    """Return the whole sequences, the engine's log-probability of each new token, and rewards."""
    sampling = {"n": GROUP, "max_new_tokens": TOKENS, "ignore_eos": True, "temperature": 1.0}
    replies = engine.generate(
        prompts, sampling | {"sampling_seed": seed}, return_logprob=True, progress_bar=False
    )
    sequences = [prompts[i // GROUP] + reply["output_ids"] for i, reply in enumerate(replies)]
    logprobs = [
        [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        for reply in replies
    ]
    return sequences, torch.tensor(logprobs), torch.tensor([reward(r["text"]) for r in replies])


def logprobs_of(policy, sequences):
    """Return the policy's log-probability of each new token. Prompts are padded on the left."""
    width = max(map(len, sequences))
    ids = torch.tensor([[0] * (width - len(tokens)) + tokens for tokens in sequences])
    mask = torch.tensor([[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences])
    logits = policy(ids, attention_mask=mask, logits_to_keep=TOKENS + 1).logits[:, :-1]
    return logits.log_softmax(2).gather(2, ids[:, -TOKENS:, None])[:, :, 0]


def train(steps):
    """Yield each step's mean reward, and how far the engine's log-probabilities are from ours."""
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(MODEL)(PROMPTS)["input_ids"]
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    with Engine(MODEL, dtype="float32", max_total_tokens=1024, log_level="error") as engine:
        for step in range(steps):
            sequences, sampled, rewards = roll_out(engine, prompts, seed=step * GROUP)
            logprobs = logprobs_of(policy, sequences)
            yield rewards.mean().item(), (logprobs - sampled).abs().max().item()

            # GRPO compares each sample with the others of its prompt, so it needs no critic.
            groups = rewards.view(len(prompts), GROUP)
            advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)
            # With one update for each rollout, the ratio is 1 and needs no clipping.
            loss = -((logprobs - sampled).exp() * advantages.view(-1, 1)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            engine.update_weights_from_tensor(policy.named_parameters(), weight_version=step + 1)


if __name__ == "__main__":
    for number, (mean, gap) in enumerate(train(int(sys.argv[1]) if sys.argv[1:] else 8)):
        print(f"step {number}: reward {mean:.2f}, log-probabilities differ by {gap:.1e}")
