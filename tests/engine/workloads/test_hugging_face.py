import json
import math

import pytest
import torch
import transformers

from lanework.engine import InputError, Settings, load_network, run_experiment
from lanework.engine.tape.tape import LOSS_KEY
from lanework.engine.workloads.hf_configs import CONFIGS, SMALL_CONFIGS
from tests.training import compile_for, make_trainer

BART = {"model_type": "bart", "vocab_size": 99, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
ROBERTA = CONFIGS["tiny-bert"] | {"model_type": "roberta", "architectures": None, "max_position_embeddings": 18}


@pytest.fixture
def text(tmp_path):
    """A file of short sentences, with labels for the classifiers."""
    path = tmp_path / "words.csv"
    rows = [f"{number % 2},{'the cat sat on a mat'[: 14 + number % 5]}" for number in range(40)]
    path.write_text("\n".join(["label,text", *rows]))
    return str(path)


@pytest.fixture
def folder(tmp_path):
    def write(config):
        (tmp_path / "a model").mkdir(exist_ok=True)
        (tmp_path / "a model" / "config.json").write_text(json.dumps(config))
        return tmp_path / "a model"

    return write


def trainer_for(name, device="cpu", **changes):
    values = {"network": f"hf:{name}", "batch": 4} | changes
    return make_trainer(load_network(Settings.parse(**values)), device, **values)


def test_gpt2_finds_its_loss_without_a_warning(monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils.logger, "warning_once", pytest.fail)
    model = load_network(Settings.parse(network="hf:tiny-gpt2")).model
    assert model.loss_function.__name__ == "ForCausalLMLoss"


@pytest.mark.parametrize("name", [*SMALL_CONFIGS, "bart"])
def test_each_kind_replays_with_its_own_loss(name, folder, text, device):
    changes = {} if "vit" in name else {"data": text, "input_shape": (20,)}
    trainer, settings = trainer_for(folder(BART) if name == "bart" else name, device, **changes)
    compiled = compile_for(trainer, "branch-parallel", settings)
    with compiled.start() as executor:
        assert compiled.check(executor).passed
        loss = executor.run()[LOSS_KEY].item()
    config = trainer.model.config
    choices = config.num_labels if "vit" in name or "classifier" in name else config.vocab_size
    assert loss == pytest.approx(math.log(choices), rel=0.35) and trainer.model.training


def test_batches_with_and_without_padding_train_as_eager_does(text, device):
    values = {"data": text, "input_shape": (16,), "batch": 2, "steps": 10, "optimizer": "adamw", "profile": False}
    settings = Settings.parse(network="hf:tiny-bert", schedules=("eager",), device=device, **values)
    run = run_experiment(load_network(settings), settings)
    eager, serial = run.results
    assert run.status == "complete" and serial.losses == pytest.approx(eager.losses, rel=1e-3), run.error
    assert serial.held_out_loss < serial.losses[0] and serial.accuracy is None
    assert any("each value needs a replay of its own" in note for note in run.notes)


def test_the_tokenizer_and_weights_in_a_folder_are_used(folder, text):
    path = folder(CONFIGS["tiny-bert"])
    saved = load_network(Settings(network=f"hf:{path}", seed=5)).model
    saved.to(torch.bfloat16).save_pretrained(path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(path)
    trainer, _ = trainer_for(f"{path}:text-classifier", data=text, input_shape=(9,), weights="pretrained")
    assert trainer.inputs[0][0, :5].tolist() == [2, 5, 6, 7, 8] and "newly initialised" in trainer.prepared.notes[0]
    loaded = trainer.model.bert.embeddings.word_embeddings.weight
    assert loaded.dtype == torch.float32
    assert torch.equal(loaded, saved.bert.embeddings.word_embeddings.weight.float())


def test_a_new_head_gets_an_output_for_each_label_but_not_for_a_typo(tmp_path):
    path = tmp_path / "topics.tsv"
    rows = "".join(f"{'abcd'[number % 4]}\tstory number {number}\n" for number in range(20))
    path.write_text(rows)
    trainer, _ = trainer_for("tiny-bert-classifier", data=str(path), input_shape=(20,))
    assert trainer.model.config.num_labels == 4
    path.write_text(rows + "dd\tone more story\n")
    with pytest.raises(InputError, match=r"'dd', first at topics\.tsv, line 21"):
        trainer_for("tiny-bert-classifier", data=str(path))


def test_code_in_the_repository_never_runs(folder, text):
    remote_code = {"auto_map": {"AutoConfig": "evil.Config", "AutoModelForCausalLM": "evil.Model"}}
    path = folder({"model_type": "novel"} | remote_code)
    (path / "evil.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(InputError, match="own code, which Lanework never runs"):
        trainer_for(path)
    folder(CONFIGS["tiny-gpt2"] | remote_code | {"attn_implementation": "someone/kernel"})
    model = trainer_for(path, data=text)[0].model
    assert type(model) is transformers.GPT2LMHeadModel and model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (ROBERTA, {"input_shape": (18,)}, "up to 17 tokens"),
        (ROBERTA, {"input_shape": (3, 8, 8)}, "sequence length alone"),
        (ROBERTA, {"data": "digits"}, "reads text"),
        (ROBERTA, {"weights": "pretrained"}, "Cannot load the weights"),
        (ROBERTA | {"architectures": ["RobertaForQuestionAnswering"]}, {}, "Use hf:.*:masked or"),
        (CONFIGS["tiny-llama"] | {"vocab_size": 10**10}, {}, "Choose a smaller config"),
        (CONFIGS["tiny-vit"] | {"num_labels": 1}, {"data": "synthetic"}, "gives a score"),
        ({"hidden_size": 8}, {}, "model type None"),
    ],
)
def test_unsupported_models_and_settings_are_refused(config, changes, message, folder):
    with pytest.raises(InputError, match=message):
        trainer_for(folder(config), **changes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-llama", "tiny-bert"])
def test_language_models_fuse(name, text):
    trainer, settings = trainer_for(name, "cuda", data=text, input_shape=(32,), precision="bf16", fuse=True)
    compiled = compile_for(trainer, "branch-parallel", settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert compiled.fusion_note is None and check.passed, (compiled.fusion_note, check.message)
    forward = {op.origin.layer for op in compiled.tape.operations if op.origin.phase == "forward"}
    norms = {
        "tiny-gpt2": {"transformer.h.0.ln_2", "transformer.h.1.ln_1"},
        "tiny-bert": {"bert.encoder.layer.0.output.LayerNorm"},
    }
    assert norms.get(name, set()) <= forward
