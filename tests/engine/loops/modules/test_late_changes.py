"""What a script may begin to do with a module or its outputs at any step, also once the module is being replayed."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.hooks import RemovableHandle

from lanework.engine import replays_of
from tests.module_loops import STEPS, WIDTH, assert_same_as_eager, block, mlp, plain_step, replayed_modules, train


class Returning(nn.Module):
    """Returns what `outputs` makes of its features and its prediction."""

    def __init__(self, outputs):
        super().__init__()
        self.body, self.head, self.outputs = mlp(), block(), outputs

    def forward(self, x):
        features = self.body(x)
        return self.outputs(features, self.head(features) * features)


def retains(features, loss):
    features.retain_grad()
    loss.backward()
    return features.grad


def hooks(features, loss):
    features.register_hook(lambda gradient: gradient * 0.1)
    (loss + features.mean()).backward()


def differentiates(features, loss):
    return torch.autograd.grad(loss, features)


@pytest.mark.parametrize("first_step", [3, 4, 8])
@pytest.mark.parametrize("ask", [retains, hooks, differentiates])
def test_the_gradient_of_an_output_that_feeds_another_may_be_asked_for_late(ask, first_step, device):
    def step(model, x, number):
        features, _, loss = model(x)
        return ask(features, loss) if number >= first_step else loss.backward()

    assert_same_as_eager(lambda: Returning(lambda features, y: (features, y, y.square().mean())), step, device)


def test_a_replay_registers_no_hook_that_would_slow_the_next_check_of_its_guards(device):
    hook_counters = []

    def step(model, x, number):
        model(x)[1].backward()
        hook_counters.append(RemovableHandle.next_id)

    assert_same_as_eager(lambda: Returning(lambda features, y: (y, y.square().mean())), step, device)
    assert hook_counters[-1] == hook_counters[-2]


def test_a_hook_counts_although_the_script_has_dropped_its_tensor(device):
    def step(model, x, number):
        y, loss = model(x)
        if number > 6:
            y.register_hook(lambda gradient: gradient * 2)
        del y
        loss.backward()

    assert assert_same_as_eager(lambda: Returning(lambda _, y: (y, y.mean())), step, device).replays


def test_a_detached_alias_of_an_output_has_no_history(device):
    def step(model, x, number):
        y, detached, view = model(x)
        assert not detached.requires_grad and view is not y
        (y * detached).mean().backward()

    make_model = lambda: Returning(lambda _, y: (y, y.detach(), y.view_as(y)))  # noqa: E731
    assert replayed_modules(assert_same_as_eager(make_model, step, device)) == {""}


def test_a_conjugated_output_stays_lazy(device):
    def step(model, x, number):
        spectrum = model(x)
        assert spectrum.is_conj()
        spectrum.imag.mean().backward()

    assert assert_same_as_eager(lambda: Returning(lambda _, y: torch.fft.fft(y).conj()), step, device).replays


@pytest.mark.parametrize("first_step", [0, 8])
@pytest.mark.parametrize(
    ("outputs", "replayed"),
    [
        (lambda _, y: (y, y[:, :2]), {""}),
        (lambda _, y: (y[:, :2], y), {""}),
        (lambda _, y: (y[:, :4], y[:, 2:]), {"body", "head"}),
        (lambda _, y: (y, y.view_as(y)), {""}),
        (lambda _, y: (y[:, :4], y[:, 4:]), {""}),
    ],
)
def test_an_edit_in_place_reaches_the_gradient_of_another_view(outputs, replayed, first_step, device):
    def step(model, x, number):
        edited, view = model(x)
        assert view is not edited
        ((edited.mul_(2) if number >= first_step else edited).mean() + view.square().mean()).backward()

    assert replayed_modules(assert_same_as_eager(lambda: Returning(outputs), step, device)) == replayed


def test_an_edit_in_place_of_a_chunk_is_refused_as_in_eager():
    make_model = lambda: Returning(lambda _, y: (y, *y.chunk(2, 1)))  # noqa: E731
    model, _ = train(make_model, lambda model, x, _: model(x)[1].mean().backward(), accelerated=True)
    with pytest.raises(RuntimeError, match="function that returns multiple views"):
        model(torch.randn(6, WIDTH))[1].mul_(2)
    assert replays_of(model).reports()[0].replays == STEPS - 4


@pytest.mark.parametrize("first_step", [4, 8])
def test_a_vectorized_backward_pass_is_served(first_step, device):
    def step(model, x, number):
        if number < first_step:
            return plain_step(model, x, number)
        output = model(x)
        return torch.autograd.grad(output, model[0].weight, torch.stack([x, -x]), is_grads_batched=True)

    assert_same_as_eager(block, step, device)


def test_a_batch_that_is_returned_is_the_callers_own(device):
    class Adding(nn.Sequential):
        def forward(self, batch):
            batch["y"] = self[0](batch["x"])
            return batch

    def step(model, x, number):
        batch = {"x": x}
        assert model(batch) is batch
        batch["y"].square().mean().backward()

    assert replayed_modules(assert_same_as_eager(lambda: Adding(mlp()), step, device)) == {""}


def test_samples_that_are_detached_do_not_hold_up_the_capture(device):
    def step(model, x, number):
        for _ in range(2):
            model(x).detach()
        plain_step(model, x, number)

    assert assert_same_as_eager(mlp, step, device, steps=14).replays >= 9


def test_a_clone_that_copies_the_modules_dictionary_runs_its_own_weights(device):
    def step(model, x, number):
        if number > 6:
            clone = nn.Linear.__new__(nn.Linear)
            vars(clone).update(vars(model), _parameters={name: item * 2 for name, item in model.named_parameters()})
            model = clone
        plain_step(model, x, number)

    assert_same_as_eager(lambda: nn.Linear(WIDTH, WIDTH), step, device)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_trained_module_can_be_scripted():
    model, _ = train(mlp, accelerated=True)
    x = torch.randn(6, WIDTH)
    assert torch.equal(torch.jit.script(model.eval())(x), model(x))


def test_gradients_stay_right_after_the_module_moves_to_shared_memory():
    def step(model, x, number):
        plain_step(model, x, number)
        if number == 6:
            model.share_memory()

    assert assert_same_as_eager(mlp, step).replays >= 4


def test_an_operators_error_that_the_script_catches_leaves_eagers_state():
    class Lookup(nn.Sequential):
        def forward(self, x, indices):
            return self[1](self[0](x) + self[2](indices))

    def step(model, x, number):
        if number == 7:
            with pytest.raises(IndexError):
                model(x, torch.full((6,), 9))
        model(x, torch.full((6,), 1)).square().mean().backward()

    assert assert_same_as_eager(lambda: Lookup(mlp(), mlp(), nn.Embedding(3, WIDTH)), step).replays >= 4


def test_weights_that_keep_moving_in_memory_become_a_graph_break(device):
    def step(model, x, number):
        for _ in range(2):
            plain_step(model, x, number)
        old = model[0][0].weight.data
        model[0][0].weight.data = old.clone()
        return old  # Keeping it stops the allocator from giving its address to a later one.

    replays = assert_same_as_eager(lambda: nn.Sequential(block(), mlp()), step, device, steps=40)
    assert "1" in replayed_modules(replays) and "update that in place" in replays.explain()


def test_a_hook_that_stores_a_gradient_keeps_running(device):
    class GradCam(nn.Sequential):
        def forward(self, x):
            features = self[0](x)
            features.register_hook(lambda gradient: setattr(self, "gradient", gradient))
            return self[1](features)

    replays = assert_same_as_eager(
        lambda: GradCam(mlp(), block()), lambda *args: plain_step(*args) or args[0].gradient, device, steps=14
    )
    assert replayed_modules(replays) == {"0", "1"}


def test_a_function_that_sets_a_gradient_itself_keeps_running(device):
    class SetsGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.layer.bias.grad = gradient.sum(0)
            return gradient * 2, None

    class Model(nn.Sequential):
        def forward(self, x):
            return SetsGradient.apply(self[0](x), self[1])

    assert_same_as_eager(lambda: Model(mlp(), nn.Linear(WIDTH, WIDTH)), device=device)


@pytest.mark.parametrize("first_step", [0, 7])
def test_hooks_that_add_noise_to_gradients_draw_in_eagers_order(first_step, device):
    def step(model, x, number):
        for parameter in model.parameters() if number == first_step else ():
            parameter.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))
        plain_step(model, x, number)

    assert replayed_modules(assert_same_as_eager(mlp, step, device, steps=20)) == {""}


def in_one_region(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        (model(x) * model(-x)).float().mean().backward()


@pytest.mark.parametrize(
    ("make_model", "run", "register"),
    [
        (mlp, lambda model, x: model(x).mean().backward(), "register_post_accumulate_grad_hook"),
        (mlp, lambda model, x: torch.autograd.grad(model(x).mean(), [x, *model.parameters()]), "register_hook"),
        (mlp, in_one_region, "register_hook"),
        (lambda: nn.LSTM(WIDTH, WIDTH, 2), lambda model, x: (model(x)[0] * x.sin()).mean().backward(), "register_hook"),
    ],
)
def test_hooks_run_in_eagers_order(make_model, run, register, device):
    order = []

    def step(model, x, number):
        for index, leaf in enumerate([x.requires_grad_(), *(model.parameters() if number == 0 else ())]):
            getattr(leaf, register)(lambda _, index=index: order.append(index))
        order.clear()
        run(model, x)
        return list(order)

    assert assert_same_as_eager(make_model, step, device).replays >= 3


def test_separate_outputs_may_begin_to_get_separate_backward_passes(device):
    class Towers(nn.Sequential):
        def forward(self, x):
            return self[0](x).square().mean(), self[1](x).square().mean()

    def step(model, x, number):
        losses = model(x)
        for loss in losses if number > 6 else [sum(losses)]:
            loss.backward()

    assert_same_as_eager(lambda: Towers(mlp(), block()), step, device)


def test_an_argument_that_gets_no_gradient_may_have_a_freed_history(device):
    class Gated(nn.Sequential):
        def forward(self, x, gate):
            y = self[0](x)
            return y, y * gate

    def step(model, x, number):
        gate = model[1](x)
        gate.square().mean().backward()
        model(x, gate)[0].square().mean().backward()

    assert replayed_modules(assert_same_as_eager(lambda: Gated(mlp(), block()), step, device)) == {"0", "1"}


def test_submodules_take_over_if_the_result_hides_its_tensors(device):
    def step(model, x, number):
        model(x).y.square().mean().backward()

    replays = assert_same_as_eager(lambda: Returning(lambda _, y: SimpleNamespace(y=y)), step, device, steps=16)
    assert replayed_modules(replays) == {"body", "head"}


@pytest.mark.parametrize("edits_output", [False, True])
def test_an_edit_through_data_reaches_the_backward_pass(edits_output, device):
    def step(model, x, number):
        y = model(x)
        (y if edits_output else x).data.clamp_(0.4, 0.6)
        y.square().mean().backward()

    assert_same_as_eager(lambda: nn.Sequential(block(), block(), nn.Sigmoid()), step, device, steps=16)


def test_the_modules_tensors_can_still_be_resized():
    model, _ = train(mlp, accelerated=True)
    for tensor in model.state_dict().values():
        assert tensor.untyped_storage().resizable()


def test_a_sharded_module_runs_eagerly(tmp_path):
    def make_model():
        model = nn.Sequential(block(), block())
        for module in (model[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        return model

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, _ = train(make_model, accelerated=True)
    finally:
        torch.distributed.destroy_process_group()
    assert f"{STEPS} ran eagerly, because its parameters are sharded" in replays_of(model).explain()


def test_hooks_that_are_registered_between_the_passes_run_in_eagers_order(device):
    def step(model, x, number):
        loss, order = model(x).square().mean(), []
        hooks = [item.register_hook(lambda _, n=n: order.append(n)) for n, item in enumerate(model.parameters())]
        loss.backward()
        for hook in hooks:
            hook.remove()
        return order

    assert assert_same_as_eager(mlp, step, device).replays == STEPS - 5


def test_a_forward_pass_is_repeated_under_the_modes_that_it_first_had(device):
    class Attending(nn.Sequential):
        def forward(self, x):
            y = self[0](self[0](x))[None, None]
            return nn.functional.scaled_dot_product_attention(y, y, y)

    def step(model, x, number):
        with torch.autocast(x.device.type, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            loss = model(x).float().square().mean()
        for _ in range(2 if number == 7 else 0):
            loss.backward(retain_graph=True)
        loss.backward()

    assert assert_same_as_eager(lambda: Attending(block()), step, device, steps=8).replays == 3


def test_a_gradient_in_another_layout_rounds_as_in_eager(device):
    def step(model, x, number):
        y = model(torch.randn(64, WIDTH, device=device))
        ((y if number < 7 else y.t().contiguous()) * torch.randn(64, 64, device=device)).sum().backward()

    assert assert_same_as_eager(lambda: nn.Linear(WIDTH, 64), step, device).replays == STEPS - 5


def test_an_argument_from_inference_mode_is_refused_as_in_eager():
    model, _ = train(mlp, accelerated=True)
    with torch.inference_mode():
        x = torch.randn(6, WIDTH)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        model(x)
