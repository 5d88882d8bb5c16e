"""Writes the experts that Granite chooses for some texts, as `hit_rate.rs` reads them.

It needs PyTorch and transformers. The texts take turns, as the topics of requests do.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--passage-tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    layers: list[torch.Tensor] = []
    for layer in model.model.layers:

        def record(gate: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
            logits = inputs[0].flatten(end_dim=-2) @ next(gate.parameters()).T
            layers.append(logits.topk(model.config.num_experts_per_tok).indices)

        layer.block_sparse_moe.router.register_forward_pre_hook(record)
    size, rounds = options.passage_tokens, options.rounds
    texts = [tokenizer(it.read_text()[: 10 * size * rounds]).input_ids for it in options.texts]
    with options.out.open("w") as out, torch.inference_mode():
        for passage in (it[at * size :][:size] for at in range(rounds) for it in texts):
            layers.clear()
            model.model(torch.tensor([passage]))
            for token in torch.stack(layers, dim=1).tolist():
                print(*(",".join(map(str, experts)) for experts in token), file=out)


if __name__ == "__main__":
    main()
