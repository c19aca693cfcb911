"""A wrong kernel must be found, and named, even in a network whose gradient rounding alone moves by its whole norm."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lanework.engine import Workload
from lanework.engine.checks.local_check import LocalCheck
from lanework.engine.checks.perturbation import ROUNDING_ERROR
from lanework.engine.checks.planted_errors import replaced_kernels, with_error
from lanework.engine.planning.placement import one_lane
from lanework.engine.rewrites.rewrite import rewrite
from lanework.engine.tape.effects import operation_graph
from lanework.engine.tape.tape import ExternKernel
from tests.training import SHAPE, Net, compile_for, conv, head, make_trainer, tape_of

MASKS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward")


@rewrite(changes_rounding=True)
def norms_of_its_own(tape):
    """Stands for own kernels: the same BatchNorm, whose first result then differs by a rounding error."""

    def instead(operation):
        def run(*args):
            first, *rest = operation.operator(*args)
            return first.mul_(1 + 2**-8 * torch.arange(first.shape[-1], device=first.device).remainder(3).sub(1)), *rest

        names = tuple(operation.named_arguments())
        writes = frozenset() if "backward" in operation.kind else frozenset({"running_mean", "running_var"})
        return replace(operation, operator=ExternKernel("norm", run, names, writes))

    return replace(tape, operations=tuple(instead(op) if "batch_norm" in op.kind else op for op in tape.operations))


def residual_network(device):
    def block():
        body = nn.Sequential(conv(8, 8), nn.BatchNorm2d(8), nn.ReLU(inplace=True), conv(8, 8, 1), nn.BatchNorm2d(8))
        return Net(lambda m, x: (x + m.body(x)).relu(), body=body)

    torch.manual_seed(0)
    net = nn.Sequential(conv(2, 8), *(block() for _ in range(4)), head(8))
    trainer, settings = make_trainer(net, device, precision="bf16")
    serial = compile_for(trainer, "serial", settings)
    return with_tape(replace(serial, changes_rounding=True), norms_of_its_own(serial.tape))


@pytest.fixture(scope="module")
def compiled(device):
    return residual_network(device)


def with_tape(compiled, tape):
    graph = operation_graph(tape)
    return replace(compiled, tape=tape, graph=graph, plan=one_lane(graph))


def test_kernels_that_only_round_differently_pass(compiled):
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert check.passed and not check.bit_identical and "Given eager's inputs" in check.message, check.message


def test_perturbations_keep_probabilities_and_labels_within_one(device):
    def forward(m, x):
        scores = m.head(x)
        return scores + nn.functional.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))

    trainer, settings = make_trainer(Net(forward, head=head(2)), device)
    serial = compile_for(trainer, "serial", settings)
    with serial.segment.snapshot():
        assert LocalCheck(serial.segment, serial.tape).check(serial.tape).passed


def test_a_rounded_weight_may_move_a_running_mean_that_has_settled(monkeypatch):
    monkeypatch.setitem(ROUNDING_ERROR, (torch.float32, "cpu"), 2**-11)  # As on a GPU, with TF32.
    torch.manual_seed(0)
    body = nn.Sequential(conv(2, 16), nn.BatchNorm2d(16), head(16))
    trainer, settings = make_trainer(Net(lambda m, x: m.body(x + 3), body=body), "cpu")
    segment = compile_for(trainer, "serial", settings).segment
    segment.load(next(segment.batches()))
    with segment.zero_learning_rate():
        for _ in range(25):
            segment.run()

    def with_rounded_weight(operation):
        def run(images, weight, *rest):
            rounded = ((weight.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
            return operation.operator(images, rounded, *rest)

        return replace(operation, operator=ExternKernel("tf32", run, tuple(operation.named_arguments())))

    tape = segment.tape
    operations = tuple(with_rounded_weight(op) if op.kind == "convolution" else op for op in tape.operations)
    check = LocalCheck(segment, tape).check(replace(tape, operations=operations))
    assert check.passed, check.message


def test_five_percent_in_any_one_kernel_fails_and_names_its_layer(device):
    """Only a copy of the last ReLU's result is probed. Its flipped masks must not count as rounding noise."""
    compiled = residual_network(device)  # A new one, whatever the other tests have loaded.
    tape = compiled.tape
    with compiled.segment.snapshot():
        local = LocalCheck(compiled.segment, tape.exact)
        assert len(replaced_kernels(tape)) == 16
        for position in replaced_kernels(tape):
            check = local.check(with_error(tape, position, 0.05))
            blamed = check.message.partition(" is wrong")[0]
            assert not check.passed and str(tape.operations[position].origin) in blamed, (position, check.message)


def test_the_schedule_s_check_includes_it(compiled):
    wrong = with_tape(compiled, with_error(compiled.tape, replaced_kernels(compiled.tape)[11], 0.05))
    with wrong.start() as executor:
        check = wrong.check(executor)
    assert not check.passed and check.message.startswith("A kernel of layer '3.body.1'"), check.message


def test_a_kernel_that_keeps_a_term_which_eager_rounds_away_passes():
    """Squeeze-and-excitation adds a pooled gradient to one far larger, and EfficientNet came close to failing."""

    def forward(m, x):
        x = m.norm(m.first(nn.functional.interpolate(x, (192, 192)) + m.texture))
        return m.head(m.last(x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()) * m.signs)

    def in_one_kernel(add):
        if add.kind != "add" or add.origin.phase != "backward":
            return add
        product, pooled = sorted(add.args, key=lambda view: view not in products)
        fused = ExternKernel("fused", lambda a, b, c: (a.float() * b + c).to(a.dtype), ("a", "b", "c"))
        return replace(add, operator=fused, args=(*products[product].args, pooled))

    torch.manual_seed(0)
    layers = {"first": conv(2, 8, 1), "norm": nn.BatchNorm2d(8), "gate": conv(8, 8, 1), "last": conv(8, 8, 1)}
    net = Net(forward, head=nn.Sequential(nn.AvgPool2d(32), head(8)), **layers)
    net.register_buffer("texture", torch.randn(192, 192))
    net.register_buffer("signs", torch.randn(192, 192))
    exact, local = local_check_in_bf16(net)
    products = {operation.results[0]: operation for operation in exact.operations if operation.kind == "mul"}
    check = local.check(replace(exact, operations=tuple(map(in_one_kernel, exact.operations))))
    assert check.passed and not check.bit_identical, check.message


def local_check_in_bf16(net):
    trainer, _ = make_trainer(net, "cpu", precision="bf16")
    exact = tape_of(trainer)
    return exact, LocalCheck(trainer.capture().program.segments[0], exact)


@pytest.mark.parametrize("terms_cancel", [True, False])
def test_a_bias_gradient_may_sum_its_terms_unrounded_but_may_not_be_five_percent_off(terms_cancel):
    def forward(m, x):
        rows = m.linear(x.reshape(-1, 6)).view(len(x), -1, 32)
        return m.out((rows * m.factors).mean(1))

    torch.manual_seed(0)
    net = Net(forward, linear=nn.Linear(6, 32), out=nn.Linear(32, 3))
    factors = torch.randn(12, 32)
    net.register_buffer("factors", (factors - 0.99 * terms_cancel * factors.mean(0)).bfloat16())
    exact, local = local_check_in_bf16(net)
    product = next(op for op in exact.operations if op.kind == "mul" and op.origin.phase == "backward")
    position = max(index for index, op in enumerate(exact.operations) if op.kind == "sum")

    def sum_of_products(gradient, factors):
        return (gradient.float() * factors).sum((0, 1)).bfloat16().view(1, 32)

    operations = list(exact.operations)
    fused = ExternKernel("fused", sum_of_products, ("gradient", "factors"))
    operations[position] = replace(operations[position], operator=fused, args=product.args, kwargs={})
    tape = replace(exact, operations=tuple(operations))
    check = local.check(tape)
    assert check.passed and not check.bit_identical, check.message
    if not terms_cancel:
        assert not local.check(with_error(tape, position, 0.05)).passed


def test_two_copies_of_a_matrix_may_each_have_the_error_of_the_matrix():
    """Eager's two products read one buffer, which the first probe resets. Inductor may store it once for each."""

    def forward(m, x):
        matrix = (m.entry(x.flatten(1)) + 16) - 16  # This magnifies the rounding error.
        spare = matrix.clone()
        return m.out(m.by_rows(matrix) + m.by_columns(matrix.t()) + spare.mean())

    torch.manual_seed(0)
    layers = {"by_rows": nn.Linear(8, 8), "by_columns": nn.Linear(8, 8), "out": nn.Linear(8, 3)}
    exact, local = local_check_in_bf16(Net(forward, entry=nn.Linear(72, 8), **layers))
    position = [operation.kind for operation in exact.operations].index("sub")
    add, subtract, clone = exact.operations[position - 1 : position + 2]

    def rewritten(operation):
        if operation is subtract:
            return replace(operation, operator=ExternKernel("fused", torch.clone, ("x",)), args=add.args[:1])
        if operation.kind == "addmm" and operation.origin.layer == "by_columns":
            bias, transposed, weight = operation.args
            return replace(operation, args=(bias, replace(transposed, buffer=clone.results[0].buffer), weight))
        return operation

    tape = replace(exact, operations=tuple(map(rewritten, exact.operations)))
    assert sum(old is not new for old, new in zip(exact.operations, tape.operations, strict=True)) == 2
    check = local.check(tape)
    assert check.passed and not check.bit_identical, check.message


def test_an_fp32_copy_of_a_probed_input_may_have_that_input_s_error():
    """LoRA's adapters read such a copy. Inductor writes it in the kernel that writes the input, and unrounded."""

    def forward(m, x):
        hidden = (m.entry(x.flatten(1)) + 16) - 16  # This magnifies the rounding error.
        base = m.base(hidden)
        with torch.autocast("cpu", enabled=False):
            adapted = m.adapter(nn.functional.dropout(hidden.float(), 0.1))
        return base + adapted

    torch.manual_seed(0)
    layers = {"entry": nn.Linear(72, 64), "base": nn.Linear(64, 3), "adapter": nn.Linear(64, 3)}
    exact, local = local_check_in_bf16(Net(forward, **layers))
    position = [operation.kind for operation in exact.operations].index("sub")
    add, subtract = exact.operations[position - 1 : position + 1]
    copy = next(op for op in exact.operations if op.kind == "_to_copy" and op.args[0] == subtract.results[0])
    operations = list(exact.operations)
    unrounded = ExternKernel("fused", lambda x: x.float(), ("x",))
    operations[exact.operations.index(copy)] = replace(copy, operator=unrounded, args=add.args[:1], kwargs={})
    tape = replace(exact, operations=tuple(operations))
    check = local.check(tape)
    assert check.passed and not check.bit_identical, check.message
    assert not local.check(with_error(tape, exact.operations.index(copy), 0.5)).passed


def test_a_more_exact_loss_passes_although_the_last_layer_is_zero():
    """No perturbed weight moves the logits, so the end-to-end check must perturb results too."""

    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.Linear(8, 10), nn.LogSoftmax(1))
    nn.init.zeros_(net[2].weight)
    nn.init.zeros_(net[2].bias)
    labels = torch.arange(11) % 10  # Nearly even, so that the gradient's terms cancel.
    workload = Workload(net, data=(torch.randn(11, *SHAPE), labels), loss=nn.functional.nll_loss)
    trainer, settings = make_trainer(workload, "cpu", precision="bf16", batch=11, lr=1e-9)
    serial = compile_for(trainer, "serial", settings)

    def from_logits(gradient, logits):
        return (gradient.float() - logits.float().softmax(1) * gradient.float().sum(1, keepdim=True)).bfloat16()

    logits = next(op.args[0] for op in serial.tape.operations if op.kind == "_log_softmax")
    fused = ExternKernel("fused", from_logits, ("gradient", "logits"))
    operations = tuple(
        replace(op, operator=fused, args=(op.args[0], logits)) if op.kind == "_log_softmax_backward_data" else op
        for op in serial.tape.operations
    )
    tape = replace(serial.tape, operations=operations, exact=serial.tape)
    compiled = with_tape(replace(serial, changes_rounding=True), tape)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert check.passed and not check.bit_identical, check.message


def test_a_relu_s_backward_may_read_a_copy_of_its_probed_result():
    """Between two stages, Inductor stores the result once for the next layer, and once in the recorded layout."""

    def forward(m, x):
        rows = x.reshape(-1, 6)
        return m.out((m.left(rows) * 1.1 + m.right(rows)).relu()).view(len(x), -1, 3).sum(1)

    torch.manual_seed(0)
    exact, local = local_check_in_bf16(
        Net(forward, left=nn.Linear(6, 512), right=nn.Linear(6, 512), out=nn.Linear(512, 3))
    )
    multiply, add, relu, mask = (
        next(op for op in exact.operations if op.kind == kind) for kind in ("mul", "add", "relu", "threshold_backward")
    )

    def unrounded(left, right):
        result = (left.float() * 1.1 + right).relu().bfloat16()
        return result, result.clone()

    copy = add.results[0]  # Nothing else uses this buffer any more.
    fused = replace(
        relu,
        operator=ExternKernel("fused", unrounded, ("left", "right")),
        args=(multiply.args[0], add.args[1]),
        results=(*relu.results, copy),
        allocates=(*relu.allocates, copy.buffer),
    )
    edits = {id(relu): fused, id(mask): replace(mask, args=(mask.args[0], copy, 0))}
    operations = tuple(edits.get(id(op), op) for op in exact.operations if op is not add)
    check = local.check(replace(exact, operations=operations))
    assert check.passed and not check.bit_identical, check.message


def bypassing_tape(activation, rewritten_kinds):
    """Return a network's check, and its tape in which a sum stays unrounded and these operations recompute it."""

    def forward(m, x):
        rows = x.reshape(-1, 6)
        return m.out(activation(m.left(rows) * 1.1 + m.right(rows))).view(len(x), -1, 3).sum(1)

    torch.manual_seed(0)
    exact, local = local_check_in_bf16(
        Net(forward, left=nn.Linear(6, 512), right=nn.Linear(6, 512), out=nn.Linear(512, 3))
    )
    multiply, add = (next(op for op in exact.operations if op.kind == kind) for kind in ("mul", "add"))
    terms = multiply.args[0], add.args[1]

    def recomputing(operation):
        at = 1 if "backward" in operation.kind else 0

        def run(left, right, *gradient):
            args = *gradient, (left.float() * 1.1 + right).bfloat16(), *operation.args[at + 1 :]
            return operation.operator(*args)

        kernel = ExternKernel("fused", run, ("left", "right", "gradient")[: 2 + at])
        return replace(operation, operator=kernel, args=(*terms, *operation.args[:at]))

    operations = [recomputing(op) if op.kind in rewritten_kinds else op for op in exact.operations]
    return local, replace(exact, operations=tuple(operations))


@pytest.mark.parametrize("kinds", [{"relu"}, {"relu", "threshold_backward"}])
def test_a_relu_s_backward_may_recompute_its_mask_but_may_not_be_three_percent_off(kinds):
    local, tape = bypassing_tape(torch.relu, kinds)
    check = local.check(tape)
    assert check.passed and not check.bit_identical, check.message
    position = [operation.origin.phase for operation in tape.operations].index("backward")
    position = next(i for i, op in enumerate(tape.operations) if i > position and op.results[0].sizes[-1:] == (512,))
    assert not local.check(with_error(tape, position, 0.03)).passed


def test_a_bias_gradient_may_be_summed_before_a_probe_resets_its_terms():
    local, tape = bypassing_tape(nn.LeakyReLU(-1.0), {"leaky_relu", "leaky_relu_backward"})
    operations = list(tape.operations)
    mask = next(op for op in operations if op.origin.phase == "backward" and op.kind == "fused")
    total = next(op for op in operations if op.kind == "sum" and op.args[0] == mask.results[0])
    operations.remove(total)
    operations.insert(operations.index(mask) + 1, total)
    check = local.check(replace(tape, operations=tuple(operations)))
    assert check.passed and not check.bit_identical, check.message


@pytest.mark.parametrize(
    "activation",
    [nn.LeakyReLU(0.1), nn.ReLU6(), nn.ReLU6(inplace=True), pytest.param(lambda x: x.relu().clone(), id="copied ReLU")],
    ids=str,
)
def test_a_mask_that_no_probe_resets_may_flip_where_no_perturbed_run_flipped_it(activation):
    def forward(m, x):
        return m.out(activation(m.entry(x.flatten(1)) - m.near_threshold))

    torch.manual_seed(0)
    net = Net(forward, entry=nn.Linear(72, 8), out=nn.Linear(8, 3))
    net.register_buffer("near_threshold", torch.zeros(8))
    with torch.no_grad():
        net.entry.weight[0], net.entry.bias[0] = 0, 1e-7
    trainer, _ = make_trainer(net, "cpu")
    exact = tape_of(trainer)
    local = LocalCheck(trainer.capture().program.segments[0], exact)
    shifted = ExternKernel("fused", lambda values, threshold: values - threshold - 2e-7, ("values", "threshold"))
    tape = replace(
        exact, operations=tuple(replace(op, operator=shifted) if op.kind == "sub" else op for op in exact.operations)
    )
    check = local.check(tape)
    assert check.passed and not check.bit_identical, check.message
    mask = next(index for index, op in enumerate(tape.operations) if op.kind in MASKS)
    assert not local.check(with_error(tape, mask, 0.01)).passed
