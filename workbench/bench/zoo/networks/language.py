"""Text networks from transformers."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lanework.engine.errors import UnavailableError

from .task import TINY_VOCABULARY, Logits, Task, random_tokens, token_loss

QWEN3_SMALL = {  # Qwen3-0.6B's shape.
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_TOKENS_USED = 32_000
_GPT2 = {"model_type": "gpt2", "vocab_size": 50_304}
_TINY = {
    "vocab_size": TINY_VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TINY_LLAMA = _TINY | {"num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 32}
_TINY_LENGTH = 8


def _decoder(config: dict[str, Any], tiny_config: dict[str, Any], tiny: bool) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    values = config | tiny_config if tiny else config
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**values, use_cache=False), dtype=torch.float32)


def _next_token_task(model: nn.Module, batch: int, tiny: bool, length: int = 512) -> Task:
    vocabulary, length = (TINY_VOCABULARY, _TINY_LENGTH) if tiny else (_TOKENS_USED, length)
    return Task(Logits(model, "input_ids"), random_tokens(vocabulary, batch, length, length), token_loss)


def _translation_task(model: nn.Module, batch: int, tiny: bool) -> Task:
    vocabulary, source, target = (TINY_VOCABULARY, _TINY_LENGTH, 4) if tiny else (_TOKENS_USED, 256, 128)
    tokens = random_tokens(vocabulary, batch, source, target, target)
    return Task(Logits(model, "input_ids", "decoder_input_ids"), tokens, token_loss)


def bert(batch: int, tiny: bool) -> Task:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = _TINY | {"intermediate_size": 32, "max_position_embeddings": _TINY_LENGTH} if tiny else {}
    tokens = random_tokens(TINY_VOCABULARY, batch, _TINY_LENGTH) if tiny else random_tokens(30_000, batch, 128)
    model = BertForSequenceClassification(BertConfig(num_labels=4, **sizes))
    return Task(Logits(model, "input_ids"), (*tokens, torch.randint(4, (batch,))))


def gpt2(batch: int, tiny: bool) -> Task:
    return _next_token_task(_decoder(_GPT2, _TINY | {"n_positions": _TINY_LENGTH}, tiny), batch, tiny)


def gpt2_for_pretraining(batch: int, tiny: bool) -> Task:
    config = _GPT2 | {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    return _next_token_task(_decoder(config, _TINY | {"n_positions": _TINY_LENGTH}, tiny), batch, tiny, length=1024)


def llama(batch: int, tiny: bool) -> Task:
    config = {
        "model_type": "llama",
        "vocab_size": 32_000,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    }
    return _next_token_task(_decoder(config, _TINY_LLAMA, tiny), batch, tiny)


def qwen_lora(batch: int, tiny: bool) -> Task:
    if find_spec("peft") is None:
        raise UnavailableError("qwen-lora needs peft. Install it with: pip install peft")
    import peft

    adapters = peft.LoraConfig(r=4 if tiny else 16, target_modules="all-linear", init_lora_weights=False)
    return _next_token_task(
        peft.get_peft_model(_decoder(QWEN3_SMALL, _TINY_LLAMA, tiny).bfloat16(), adapters), batch, tiny
    )


def mixture_of_experts(batch: int, tiny: bool) -> Task:
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": 32_000,
        "hidden_size": 512,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 512,
    }
    tiny_config = _TINY_LLAMA | {"num_experts": 4, "moe_intermediate_size": 16}
    return _next_token_task(_decoder(config, tiny_config, tiny).bfloat16(), batch, tiny)


def gemma(batch: int, tiny: bool) -> Task:
    """Gemma 3 with 270M's layers, but fewer of them and a smaller vocabulary. Five in six have a sliding window."""
    config = {
        "model_type": "gemma3_text",
        "vocab_size": 64_000,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 256,
    }
    return _next_token_task(_decoder(config, _TINY_LLAMA | {"sliding_window": 4}, tiny), batch, tiny)


def lfm2(batch: int, tiny: bool) -> Task:
    """A language model in which two layers in three have a short gated convolution in place of attention."""
    config = {
        "model_type": "lfm2",
        "vocab_size": 32_000,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "full_attn_idxs": [2, 5, 8, 11],
    }
    tiny_config = _TINY_LLAMA | {"num_hidden_layers": 2, "full_attn_idxs": [1]}
    return _next_token_task(_decoder(config, tiny_config, tiny), batch, tiny)


def t5_small(batch: int, tiny: bool) -> Task:
    from transformers import T5Config, T5ForConditionalGeneration

    tiny_sizes = {"vocab_size": TINY_VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(use_cache=False, **tiny_sizes if tiny else {})
    return _translation_task(T5ForConditionalGeneration(config), batch, tiny)


def bart_base(batch: int, tiny: bool) -> Task:
    from transformers import BartConfig, BartForConditionalGeneration

    if tiny:
        sizes = encoder_decoder_sizes(width=16, layers=1, heads=2)
        sizes |= {"vocab_size": TINY_VOCABULARY, "max_position_embeddings": _TINY_LENGTH}
    else:
        sizes = encoder_decoder_sizes(width=768, layers=6, heads=12)
    return _translation_task(BartForConditionalGeneration(BartConfig(use_cache=False, **sizes)), batch, tiny)


def encoder_decoder_sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    """Return the sizes under the names that BART's and Whisper's configs have for them."""
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{half}_{name}": sizes[name] for half in ("encoder", "decoder") for name in sizes}
