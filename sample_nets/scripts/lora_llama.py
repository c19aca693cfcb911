"""Instruction tuning with PEFT: LoRA with dropout on a frozen Llama, with gradient checkpointing and padded rows."""

import peft
import torch
import transformers

from lanework.sample_nets.scripts.harness import Harness, print_digest

PROMPT_TOKENS = 3
IGNORED_LABEL = -100


def main() -> None:
    harness = Harness(warm_up_steps=40, block_steps=2)
    vocabulary, width, depth, heads, length, batch = (
        (32_000, 1024, 12, 16, 256, 4) if harness.big else (64, 16, 2, 2, 12, 2)
    )
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        use_cache=False,
    )
    with torch.device(harness.device):
        llama = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if harness.on_gpu else torch.float32)
    llama.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_dropout=0.05)
    model = harness.compiled(peft.get_peft_model(llama, adapters).train())
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 5, harness.max_steps)
    for _ in harness.steps():
        is_padding = torch.arange(length) >= torch.randint(length // 2, length + 1, (batch, 1))
        tokens = torch.randint(1, vocabulary, (batch, length)).masked_fill(is_padding, 0)
        labels = tokens.masked_fill(is_padding, IGNORED_LABEL)
        labels[:, :PROMPT_TOKENS] = IGNORED_LABEL
        inputs = {"input_ids": tokens, "attention_mask": (~is_padding).long(), "labels": labels}
        model(**{name: tensor.to(harness.device) for name, tensor in inputs.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print_digest(trained)


if __name__ == "__main__":
    main()
