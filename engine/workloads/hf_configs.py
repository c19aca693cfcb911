"""The built-in Hugging Face configs, which need no download.

The web server lists these, so this module must import neither torch nor transformers.
"""

from typing import Any

_BYTE_VOCABULARY = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TINY_SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TINY_BERT = {"model_type": "bert", **_BYTE_VOCABULARY, **_TINY_SIZE, "intermediate_size": 256}
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}

# A shared server offers only these.
SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "tiny-gpt2": {**_GPT2, **_BYTE_VOCABULARY, **_TINY_SIZE, "n_positions": 512},
    "tiny-llama": {
        **_LLAMA,
        **_BYTE_VOCABULARY,
        **_TINY_SIZE,
        "num_key_value_heads": 2,
        "intermediate_size": 192,
        "max_position_embeddings": 512,
    },
    "tiny-bert": {**_TINY_BERT, "architectures": ["BertForMaskedLM"]},
    "tiny-bert-classifier": {**_TINY_BERT, "architectures": ["BertForSequenceClassification"]},
    "tiny-t5": {
        "model_type": "t5",
        "vocab_size": 260,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 256,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "n_positions": 512,
    },
    "tiny-vit": {
        "model_type": "vit",
        **_TINY_SIZE,
        "intermediate_size": 256,
        "image_size": 16,
        "patch_size": 4,
        "num_labels": 10,
    },
}
CONFIGS: dict[str, dict[str, Any]] = SMALL_CONFIGS | {
    "bert-base-classifier": {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
    "gpt2-small": {**_GPT2, "vocab_size": 50_304},
    "llama-small": {
        **_LLAMA,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "intermediate_size": 2048,
    },
}
