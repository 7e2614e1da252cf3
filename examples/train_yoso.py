"""Trains a small YOSO model of transformers to fill in masked words, on long made-up documents.

Each document draws its words from one topic. A masked word's own position says nothing of that
topic, so the loss falls below that of a blind guess only if attention works.
"""

import argparse
import math
import time

import torch
import transformers
from torch import Tensor

import warpgather as wg

TOPICS = 4
WORDS = 4  # Of each topic.
MASK = TOPICS * WORDS
LOSS_WITHOUT_CONTEXT = math.log(TOPICS * WORDS)
LOSS_WITH_CONTEXT = math.log(WORDS)


def documents(tokens: int) -> tuple[Tensor, Tensor]:
    """One of each topic: the words with 15% masked, and the labels of those."""
    words = WORDS * torch.arange(TOPICS)[:, None] + torch.randint(WORDS, (TOPICS, tokens))
    hidden = torch.rand(TOPICS, tokens) < 0.15
    return torch.where(hidden, MASK, words), torch.where(hidden, words, -100)


def build_model(tokens: int) -> torch.nn.Module:
    config = transformers.YosoConfig(
        vocab_size=MASK + 1,
        pad_token_id=None,
        hidden_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=64,
        hidden_dropout_prob=0.0,
        max_position_embeddings=tokens,
        use_expectation=False,
        num_hash=16,
        hash_code_len=6,
    )
    return transformers.YosoForMaskedLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 64 or options.steps < 1:
        parser.error("--tokens must be at least 64, and --steps at least 1")

    torch.manual_seed(options.seed)
    model = build_model(options.tokens).to(options.device).train()
    print(wg.accelerate(model))
    print(
        f"{options.tokens} tokens a document. A blind guess has a loss of "
        f"{LOSS_WITHOUT_CONTEXT:.2f}, and one that knows the topic {LOSS_WITH_CONTEXT:.2f}."
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        words, labels = (tensor.to(options.device) for tensor in documents(options.tokens))
        loss = model(input_ids=words, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step in (1, options.steps) or step % 10 == 0:
            print(f"step {step:>3}  loss {loss.item():.2f}  {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
