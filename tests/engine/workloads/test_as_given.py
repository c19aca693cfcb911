"""`run` trains the model as it was given, and gives it back so."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lanework.engine import InputError, Settings, Workload, run_experiment
from lanework.engine.tape.tape import Key
from tests.training import Net, compile_for, conv, head, make_trainer, make_workload


def run(workload, **changes):
    values = {"network": "test", "batch": 8, "steps": 3, "device": "cpu", "profile": False, "schedules": ("eager",)}
    return run_experiment(workload, Settings.parse(**values | changes))


def normed():
    return nn.Sequential(conv(2), nn.BatchNorm2d(4), nn.Dropout(0.5), conv(), nn.BatchNorm2d(4), head())


@pytest.mark.parametrize("own_data", [True, False])
def test_modules_in_eval_mode_stay_so(own_data):
    model = normed()
    model[1].eval(), model[2].eval()
    modes = [module.training for module in model.modules()]
    if not own_data:  # Finding the input shape runs the model in eval mode too.
        model[5] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))
        modes = [module.training for module in model.modules()]
    trainer, _ = make_trainer(model if own_data else Workload(model), "cpu", precision="bf16")
    trainer.prepared.evaluate()
    trainer.run()
    assert [module.training for module in model.modules()] == modes
    assert (int(model[1].num_batches_tracked), int(model[4].num_batches_tracked)) == (0, 1)


def test_a_model_that_freezes_itself_in_train_does_so_and_a_model_in_eval_mode_gets_a_note():
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    trainer, _ = make_trainer(Freezing(*normed()), "cpu")
    assert not trainer.model[1].training and trainer.model[4].training and not trainer.prepared.notes
    assert "eval mode, as it was given" in make_trainer(normed().eval(), "cpu")[0].prepared.notes[0]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, scores, labels):
        return functional.cross_entropy(scores / self.temperature, labels)


@pytest.mark.parametrize("as_method", [False, True])
def test_a_loss_module_trains_and_is_put_back(device, as_method):
    loss = Tempered()
    workload = Workload(normed(), loss=loss.forward if as_method else loss, data=make_workload(None).data)
    trainer, settings = make_trainer(workload, device)
    compiled = compile_for(trainer, "branch-parallel", settings)
    with compiled.start() as executor, trainer.snapshot():
        assert compiled.check(executor).passed
        gradient = executor.run()[Key("gradient", "(loss).temperature")]
        torch.testing.assert_close(loss.temperature.detach(), 1 - settings.learning_rate * gradient)
    assert gradient != 0 and loss.temperature == 1


def sentences(collate):
    rows = [(torch.arange(1, 2 + n % 7), n % 2) for n in range(50)]
    model = Net(lambda m, tokens: m.out(m.words(tokens).sum(1)), words=nn.Embedding(9, 4), out=nn.Linear(4, 2))
    return Workload(model, data=DataLoader(rows, 4, shuffle=True, collate_fn=collate))


def padded(rows, length=None, batch_first=True):
    tokens = pad_sequence([row for row, _ in rows], batch_first=True)
    tokens = functional.pad(tokens, (0, length - tokens.shape[1])) if length else tokens
    return tokens if batch_first else tokens.T, torch.tensor([label for _, label in rows])


def test_a_loader_keeps_its_collate_fn():
    done = run(sentences(lambda rows: padded(rows, 11)), schedules=("pipelined",))
    assert done.status == "complete" and done.workload.input_shapes == ((11,),)


def test_batches_that_change_shape_run_eagerly_and_no_other_way():
    done = run(sentences(padded), batch=2)
    assert [result.schedule for result in done.results] == ["eager"] and len(done.results[0].losses) == 3
    assert "batches change shape" in done.error and "Pad each batch" in done.error


def test_a_batch_that_is_not_in_rows_is_never_cut():
    """Time comes first here, and there are as many tokens as samples, so cutting it would raise no error."""
    workload = sentences(lambda rows: padded(rows, 8, batch_first=False))
    workload.model.run = lambda m, tokens: m.out(m.words(tokens).sum(0))
    done = run(workload, schedules=("pipelined",))
    assert done.baseline.check.passed and "pipelined: The batch cannot be cut" in done.error
    with pytest.raises(InputError, match="cannot be cut"):
        run(workload, accumulate=2)


def test_a_loader_s_sampler_is_kept_or_refused():
    dataset = TensorDataset(*make_workload(None).data)
    chosen = DataLoader(dataset, 4, sampler=SubsetRandomSampler([3, 5]))
    trainer, _ = make_trainer(Workload(normed(), data=chosen, held_out=chosen), "cpu")
    assert set(trainer.inputs[0].flatten(1)[:, 0].tolist()) == set(dataset[[3, 5]][0].flatten(1)[:, 0].tolist())
    for options in ({"sampler": WeightedRandomSampler([1.0] * 40, 40)}, {"batch_size": None}):
        with pytest.raises(InputError, match=r"DataLoader has (WeightedRandomSampler|batch_size=None)"):
            make_trainer(Workload(normed(), data=DataLoader(dataset, **options)), "cpu")


@pytest.mark.parametrize("failing_call", [2, 3, 9, 14])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_weights_are_put_back_after_a_failure(failing_call, error, tmp_path):
    """The first calls are made while the Trainer is, and the weights from a file are loaded before those."""
    model, calls = normed(), iter(range(1, 1000))
    model[1].eval()
    torch.save(normed().state_dict(), tmp_path / "other.pt")
    before = copy.deepcopy(model.state_dict())

    def fail(*_):
        if next(calls) == failing_call:
            raise error

    model[5].register_forward_hook(fail)
    with pytest.raises((InputError, error)):
        raise InputError(run(make_workload(model), steps=8, weights=str(tmp_path / "other.pt")).error.strip())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model[1].training


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_submodule_is_replayed_and_given_back():
    model = nn.Sequential(torch.jit.script(normed()[:2]), head())
    before = copy.deepcopy(model.state_dict())
    result = run(make_workload(model), schedules=("eager", "serial"))
    assert result.status == "complete", result.error
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_sparse_gradient_is_refused_with_its_layer():
    model = nn.Sequential(nn.EmbeddingBag(5, 3, sparse=True))
    data = torch.randint(5, (16, 2)), torch.randint(3, (16,))
    with pytest.raises(InputError, match=r"Layer '0' has a sparse gradient.*sparse=False"):
        run(Workload(model, data=data))


@pytest.mark.parametrize("validates", [True, False])
def test_a_distribution_that_validates_its_arguments_is_refused_with_the_remedy(validates):
    def forward(net, x):
        return torch.distributions.Normal(net.mean(x), 1.0, validate_args=validates).rsample()

    result = run(make_workload(Net(forward, mean=normed())), schedules=("eager", "serial"))
    assert "Pass validate_args=False" in result.error if validates else result.status == "complete"
