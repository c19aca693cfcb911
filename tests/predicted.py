"""Predicted Runs of small networks, with error ranges that do not change when the cost model is fitted again."""

from functools import cache

from lanework.engine.runs.run import ErrorRange, PredictionFacts
from lanework.engine.spec.settings import Settings
from lanework.workbench.jobs.networks import predict_network

FACTS = PredictionFacts(
    speedup_error=ErrorRange(median=0.04, worst=0.17),
    step_time_error=ErrorRange(median=0.09, worst=0.31),
    peak_memory_error=ErrorRange(median=0.12, worst=0.4),
    held_out_networks=20,
    unfamiliar_share=0.0,
)
ERRORS = "4% in speedup (worst 17%), 9% in step time (worst 31%)"


@cache
def predicted(network="branchy:depth=1,branches=3", schedules=("branch-parallel", "pipelined"), **settings):
    run = predict_network(Settings.parse(network=network, schedules=schedules, **settings))
    return run.model_copy(update={"predicted": FACTS})
