"""Proximal policy optimisation: a rollout in a NumPy environment, and then four epochs of four minibatches."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from lanework.sample_nets.scripts.harness import Harness, print_digest

OBSERVATION_SIZE = 8
ACTIONS = 4
EPOCHS = 4
MINIBATCHES = 4
CLIP = 0.2


def build_network(hidden: int, outputs: int) -> nn.Sequential:
    first, second = nn.Linear(OBSERVATION_SIZE, hidden), nn.Linear(hidden, hidden)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(hidden, outputs))


@torch.no_grad()
def roll_out(actor: nn.Module, environments: int, horizon: int, device: str) -> list[Tensor]:
    """Return the observations, actions, log-probabilities and rewards. An action earns the coordinate that it names."""
    states = np.random.standard_normal((environments, OBSERVATION_SIZE))
    transitions = []
    for _ in range(horizon):
        observations = torch.tensor(states, dtype=torch.float32, device=device)
        policy = Categorical(logits=actor(observations))
        actions = policy.sample()
        rewards = torch.tensor(states[range(environments), actions.cpu().numpy()], dtype=torch.float32, device=device)
        transitions.append((observations, actions, policy.log_prob(actions), rewards))
        states = 0.9 * states + 0.4 * np.random.standard_normal(states.shape)
    return [torch.cat(column) for column in zip(*transitions, strict=True)]


def main() -> None:
    updates_per_rollout = EPOCHS * MINIBATCHES
    harness = Harness(warm_up_steps=8 * updates_per_rollout, block_steps=updates_per_rollout)
    hidden, environments, horizon = (256, 64, 32) if harness.big else (8, 4, 4)
    actor = harness.compiled(build_network(hidden, ACTIONS).to(harness.device))
    critic = harness.compiled(build_network(hidden, 1).to(harness.device))
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, lr=3e-4, eps=1e-5)
    for step in harness.steps():
        if step % updates_per_rollout == 0:
            rollout = roll_out(actor, environments, horizon, harness.device)
        if step % MINIBATCHES == 0:
            minibatches = np.random.permutation(environments * horizon).reshape(MINIBATCHES, -1)
        observations, actions, old_log_probs, returns = (part[minibatches[step % MINIBATCHES]] for part in rollout)
        policy = Categorical(logits=actor(observations))
        errors = returns - critic(observations).squeeze(1)
        advantages = errors.detach()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratios = torch.exp(policy.log_prob(actions) - old_log_probs)
        surrogate = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        (0.5 * errors.square() - surrogate - 0.01 * policy.entropy()).mean().backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
    print_digest(weights)


if __name__ == "__main__":
    main()
