"""A mixture of experts: a small Mixtral that routes each token to two of eight experts, with a balancing loss."""

import torch
import transformers

from lanework.sample_nets.scripts.harness import Harness, print_digest


def main() -> None:
    harness = Harness(warm_up_steps=60, block_steps=5)
    vocabulary, width, depth, length, batch = (8192, 512, 4, 256, 8) if harness.big else (48, 32, 1, 8, 2)
    config = transformers.MixtralConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        output_router_logits=True,
        use_cache=False,
    )
    model = harness.compiled(transformers.MixtralForCausalLM(config).to(harness.device).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in harness.steps():
        optimizer.zero_grad()
        tokens = torch.randint(vocabulary, (batch, length)).to(harness.device)
        with harness.autocast():
            output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
