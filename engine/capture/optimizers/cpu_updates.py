"""The update operations on a CPU, where an operation can read its hyperparameters and call PyTorch's own code."""

from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ...kernels.optimizers.bucketed_update import UpdateTensors, update_buckets
from ...kernels.rule import call, kernel
from ...tape.tape import Operation, Origin, View
from .group_config import GroupConfig


@kernel("weights", "momentum_buffers")
def sgd_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    momentum_buffers: list[Tensor],
    hyperparameters: Tensor,
    config: GroupConfig,
) -> None:
    lr, weight_decay, momentum, *_ = hyperparameters.tolist()
    sgd(
        weights,
        gradients,
        list(momentum_buffers),
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=config.dampening,
        nesterov=config.nesterov,
        foreach=config.foreach,
        fused=config.fused,
        maximize=False,
    )


@kernel("weights", "exp_avgs", "exp_avg_sqs", "steps")
def adam_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    hyperparameters: Tensor,
    config: GroupConfig,
) -> None:
    lr, weight_decay, beta1, beta2, eps, *_ = hyperparameters.tolist()
    adam(
        weights,
        gradients,
        exp_avgs,
        exp_avg_sqs,
        max_exp_avg_sqs=[],
        state_steps=steps,
        lr=lr,
        weight_decay=weight_decay,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        decoupled_weight_decay=config.decoupled_weight_decay,
        foreach=config.foreach,
        fused=config.fused,
        amsgrad=False,
        maximize=False,
    )


def build_cpu_update(
    tensors: UpdateTensors, hyperparameters: View, config: GroupConfig, origin: Origin
) -> list[Operation]:
    """Return an operation for each bucket. `tensors` start with the weight whose gradient is ready last."""
    operator = sgd_step if config.is_sgd else adam_step
    operations = []
    for indices in update_buckets(len(tensors.weights)):
        lists = {name: views for name, views in vars(tensors.select(indices)).items() if name in operator.parameters}
        operations.append(call(operator, origin, creates=(), **lists, hyperparameters=hyperparameters, config=config))
    return operations
