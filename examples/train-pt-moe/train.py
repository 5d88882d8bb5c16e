"""Trains a small Parallel-Track MoE on a text file, and writes a folder that Trackyard serves."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import tamm.utils.json
import torch
from tamm.models.afm_text import AFMParallelTrackMoEConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SEQUENCE_TOKENS = 128
BATCH = 8
LEARNING_RATE = 3e-3
HELD_OUT_SEQUENCES = 64
END = "<|end|>"


def train_tokenizer(text: str) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # tamm keeps token 0 for padding, so text must never have it.
    trainer = trainers.BpeTrainer(
        vocab_size=2048,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def configure(vocab_size: int) -> Any:
    return AFMParallelTrackMoEConfig(
        vocab_size=vocab_size,
        num_tracks=2,
        num_layers_per_track=4,
        num_layers_per_track_per_sync_point=2,
        hidden_dim=128,
        attention_hidden_dim=64,
        num_heads=2,
        dense_feed_forward_hidden_dim=256,
        sparse_feed_forward_hidden_dim=128,
        num_experts=4,
        local_attention_window_size=32,
    )


def loss_of(model: Any, sequences: torch.Tensor) -> torch.Tensor:
    logits = model(sequences[:, :-1]).predictions
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


def train(model: Any, tokens: torch.Tensor, seconds: float) -> None:
    """The schedule follows the clock, so that any machine finishes on time."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    sequences, start, step = tokens.unfold(0, SEQUENCE_TOKENS + 1, 1), time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 30, 1 - progress)
        loss = loss_of(model, sequences[torch.randint(len(sequences), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"{progress:4.0%}  step {step}  loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file of 100 kB or more")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    if options.out.exists() or options.minutes <= 0:
        parser.error(
            f"{options.out} exists" if options.out.exists() else "--minutes must be over 0"
        )
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    cut = len(text) * 19 // 20
    tokenizer = train_tokenizer(text[:cut])
    tokens, rest = (torch.tensor(tokenizer.encode(part).ids) for part in [text[:cut], text[cut:]])
    if min(len(tokens), len(rest)) <= SEQUENCE_TOKENS:
        parser.error(f"{options.text} is too short: its last twentieth has {len(rest)} tokens")
    held_out = rest.unfold(0, SEQUENCE_TOKENS + 1, SEQUENCE_TOKENS + 1)[:HELD_OUT_SEQUENCES]
    options.out.mkdir(parents=True)

    torch.manual_seed(0)
    config = configure(tokenizer.get_vocab_size())
    model = config.create_model()
    torch.nn.init.normal_(model.embedding.weight, std=0.05)
    train(model, tokens, 60 * options.minutes)
    with torch.no_grad():
        perplexity = math.exp(loss_of(model.eval(), held_out).item())

    # The output matrix is the embedding, and safetensors stores no tensor twice.
    weights = {k: v for k, v in model.state_dict().items() if k != "output_transform.weight"}
    safetensors.torch.save_file(weights, options.out / "model.safetensors")
    tokenizer.save(str(options.out / "tokenizer.json"))
    (options.out / "config.json").write_text(tamm.utils.json.dumps(config))
    report = {"perplexity": perplexity, "sequences": held_out.tolist()}
    (options.out / "held-out.json").write_text(json.dumps(report))
    print(f"held-out perplexity {perplexity:.3f}; wrote {options.out}")


if __name__ == "__main__":
    main()
