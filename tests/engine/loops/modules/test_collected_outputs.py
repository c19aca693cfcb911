"""Layers of a transformers model are replayed unless their own outputs are being collected."""

import pytest
from torch import nn

from tests.module_loops import WIDTH, assert_same_as_eager, replayed_modules

transformers = pytest.importorskip("transformers")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=4, use_cache=False, attn_implementation="eager", **sizes)
        self.body = transformers.LlamaModel(config)
        self.body.norm.register_forward_hook(lambda *_: print(end=""))  # A graph break above the layers.

    def forward(self, x):
        return self.body(inputs_embeds=x.view(2, 3, WIDTH))


def step_collecting(first, later):
    def step(model, x, number):
        names = first if number < 18 else later
        for name in ("hidden_states", "attentions"):
            setattr(model.body.config, f"output_{name}", name in names)
        output = model(x)
        collected = [tensor for name in names for tensor in output[name]]
        sum(tensor.sin().mean() for tensor in (output.last_hidden_state, *collected)).backward()
        return [tensor.detach() for tensor in collected]

    return step


@pytest.mark.parametrize(
    ("first", "later", "replayed"),
    [
        (["hidden_states"], ["hidden_states", "attentions"], "body.layers.0.self_attn"),
        (["attentions"], [], "body.layers.0.mlp"),
    ],
)
def test_idle_hooks_do_not_prevent_replays(device, first, later, replayed):
    replays = assert_same_as_eager(Decoder, step_collecting(first, later), device, steps=20)
    assert replayed in replayed_modules(replays), replays.explain()
    assert "transformers collects its outputs" in replays.explain()
