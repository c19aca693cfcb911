"""Records one real call of a module: its forward pass at once, and its backward pass when autograd reaches it.

    the script's graph ◀─ one node ◀─ outputs        what the script gets
    copies ◀─ the inner graph ◀─ its results         what really ran, and what the node differentiates

So each pass runs exactly once, and the script gets eager's results whatever comes of the recording.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...device.torch_private import (
    backward_has_inputs,
    backward_keeps_graph,
    count_cuda_reseedings,
    tensor_version,
    versions_of,
)
from ...errors import GraphBreak
from ...runs.run import Check
from ...runtime.passes import load_gradient
from ...runtime.step import default_generators
from ...tape.effects import persistent_writes
from ...tape.passes import split_passes
from ...tape.tape import Key, Tensors
from ..argument_copies import ArgumentCopies
from ..arguments import Arguments
from ..collectives import collectives_on
from ..data_dependent_reads import ClassifiedReads, classify_reads
from ..draws.host_draws import have_states
from ..random_draws import is_rewind
from ..recorded_call import RecordedCall, note_written_state, unrecorded_call
from ..recorder import Recording, own_failure
from ..replayable import has_rnn_dropout, unsupported_operations
from ..source_lines import call_step
from ..specialization import Specialization
from ..state_tensors import watching_for_changes
from ..watchers import HiddenWriteDetector, Watcher
from .autocast_region import AutocastRegion, casting_anew
from .autograd_graph import Gradients, InnerGraph, needed_sources
from .forward import ForwardOutcome, WatchedForward, empty_with_strides, sources_of
from .forward_modes import ForwardModes
from .hook_order import EdgeTargets, LateHooks
from .linked_outputs import INNER_GRADIENT, views_among, with_history
from .masks import MaskRecorder, classify_with_masks, mask_counts
from .observation import PassObservation
from .output_copies import OutputCopier
from .python_stores import PythonStores
from .recomputation import RepeatableForward
from .recorded_passes import (
    BATCHED_BACKWARD,
    CHANGED_STATE,
    DOUBLE_BACKWARD,
    EDITED_WEIGHTS,
    FREED_GRAPH,
    NEW_CODE,
    REPEATED_BACKWARD,
    REPLACED_DATA,
    BackwardSignature,
    RecordedPasses,
    are_batched,
    backward_causes,
    flowing_edges,
    passes_differ,
)
from .script_edits import ModuleState, ScriptTensors, versioned


class PassRecording:
    """Call `forward` once. `on_done` then gets the recording and its time, unless the backward pass never comes."""

    def __init__(
        self,
        specialization: Specialization,
        arguments: Arguments,
        earlier: RecordedPasses | None,
        on_done: Callable[[RecordedCall, float], None],
        on_irregular: Callable[[GraphBreak], None],
        around_backward: Callable[[], AbstractContextManager[object]],
        *,
        checks: bool,
    ) -> None:
        """It must equal the `earlier` recording, if one is given. With `checks`, its replay must give its results."""
        self._checks = checks
        self.is_wanted = True  # Once false, the backward pass only runs.
        self._specialization = specialization
        self._arguments = arguments
        self._earlier = earlier
        self._on_done = on_done
        self._on_irregular = on_irregular
        self._around_backward = around_backward
        self._repeatable: RepeatableForward | None = None
        self._made: Tensors = {}
        self._late_hooks: LateHooks  # The forward pass sets it.
        self._stored_count = len(specialization.stored)
        self._backward_passes = 0
        self._recording_s = 0.0

    def forward(self, region: AutocastRegion, hook_order: tuple[int, ...]) -> Any:
        """Run the forward pass, and return its result. Only the module's own errors are raised."""
        specialization, arguments = self._specialization, self._arguments
        self._hook_order = hook_order
        started = time.perf_counter()
        coverage = specialization.tracer.coverage
        try:
            copies, watched = self._prepare(arguments)
        except Exception as error:  # noqa: BLE001 - it becomes a graph break.
            self._refuse([own_failure(error)])
            return specialization.step.function(*arguments.args, **arguments.kwargs)
        with (
            watching_for_changes(self._inputs) as changed_inputs,
            casting_anew(specialization.shared_casts),
            self._recorder.active(locate_python_random=specialization.draws_python_random),
            specialization.guards.watching_iterators() as advanced_iterators,
        ):
            result = copies.call_step()
        outcome = None
        try:
            outcome = watched.finish(result, advanced_iterators)
            graph_breaks = [*outcome.graph_breaks, *copies.graph_breaks]
            if changed_inputs and not graph_breaks:
                graph_breaks = [GraphBreak("it changes an argument in place")]
            if not graph_breaks and specialization.tracer.coverage != coverage:
                graph_breaks = [NEW_CODE]  # It may have kept a tensor of the inner graph where no guard looks.
            if outcome.differentiable and not graph_breaks:
                result = self._finish_forward(arguments, outcome, region)
                self._recording_s = time.perf_counter() - started
                return result
        except Exception as error:  # noqa: BLE001 - it becomes a graph break.
            graph_breaks = [own_failure(error)]
        self._refuse(graph_breaks or [GraphBreak("it returns nothing that has a gradient")])
        self._reconnect(arguments, changed_inputs)
        return (
            outcome.side_effects.apply(arguments, outcome.made.__getitem__, clone_tensors=False) if outcome else result
        )

    def backward(self, output_gradients: Gradients) -> Gradients:
        self._backward_passes += 1
        keeps_graph = backward_keeps_graph()
        if torch.is_grad_enabled() and self._repeatable:
            self._on_irregular(DOUBLE_BACKWARD)
            self._release()
            return self._repeatable.repeat().differentiate(output_gradients, self._graph.edges)
        if self._backward_passes > 1:
            self._on_irregular(REPEATED_BACKWARD)
        elif are_batched(output_gradients):
            self._on_irregular(BATCHED_BACKWARD)
            self._release()
        elif self._repeatable:
            self._review_edits(self._repeatable.script)
        try:
            if self.is_wanted:
                with self._around_backward():
                    return self._record_backward(output_gradients, keeps_graph=keeps_graph)
            with self._with_scripts_edits():
                needed = needed_sources(self._graph.edges)
                return self._graph.differentiate(output_gradients, retain_graph=keeps_graph, needed=needed)
        finally:
            self._late_hooks.put_in_order(self._hook_order, self._graph.arrival_order)
            self._release()
            if not keeps_graph:
                self._repeatable, self._made = None, {}

    def backward_to_outputs(self, output_gradients: Gradients, edges: Sequence[int] | None) -> Gradients:
        if self._repeatable is None:
            raise RuntimeError(FREED_GRAPH)
        self._on_irregular(INNER_GRADIENT)
        self._release()
        return self._repeatable.repeat(cut=True).differentiate(output_gradients, edges or self._graph.edges)

    def _review_edits(self, script: ScriptTensors) -> None:
        self._edits = script.edits()
        if script.have_moved():
            self._refuse([REPLACED_DATA])
        elif self._edits & script.state.read_only:
            self._refuse([EDITED_WEIGHTS])
        elif self._edits and backward_has_inputs() and needed_sources(self._graph.edges) != set(self._graph.edges):
            self._release()  # A recording differentiates by all sources, which may be an error where eager's is not.

    def _with_scripts_edits(self) -> AbstractContextManager[None]:
        if self._repeatable is None:
            return nullcontext()
        return self._repeatable.script.edits_applied_to(self._inputs, self._made)

    def _prepare(self, arguments: Arguments) -> tuple[ArgumentCopies, WatchedForward]:
        """Copy the arguments to new memory, since several calls may wait for their backward passes at once."""
        specialization, earlier = self._specialization, self._earlier
        device = specialization.device
        self._copied = arguments.tensors
        history = InnerGraph([item for item in self._copied if item.grad_fn], sources_of(specialization, ()), 0)
        if history.certain_edge_count:  # As in an RNN, differentiating by the parameters would go on into that history.
            self._copied = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self._copied]
        self._inputs = [empty_with_strides(tensor).copy_(tensor) for tensor in self._copied]
        self._input_versions = list(map(tensor_version, self._inputs))
        self._example = arguments.with_tensors([tensor.detach() for tensor in self._inputs])
        passed = self._passed = arguments.with_tensors(self._inputs)
        self._reachable = versioned(tensor for tensor, _ in specialization.guards.tensors)
        self._versions_before = versions_of(self._reachable)
        self._observation = PassObservation(device, will_check=self._checks)
        watchers: list[Watcher] = [self._observation]
        self._hidden_writes = None
        if not earlier and specialization.may_hide_writes:
            state = (tensor for tensor, _ in specialization.guards.tensors if tensor.device == device)
            self._hidden_writes = HiddenWriteDetector(state)
            watchers.append(self._hidden_writes)
        self._recorder = MaskRecorder(
            specialization.model,
            self._inputs,
            device,
            generators=earlier.torch_generators if earlier else specialization.guards.generators,
            watchers=watchers,
            code=specialization.tracer,
            drawn_buffers=specialization.drawn_buffers,
        )
        copies = ArgumentCopies(specialization, arguments)
        copies.use(passed)
        return copies, WatchedForward(specialization, passed, arguments)

    def _finish_forward(self, arguments: Arguments, outcome: ForwardOutcome, region: AutocastRegion) -> Any:
        """Return the call's result behind one node."""
        specialization = self._specialization
        self._outcome: ForwardOutcome | None = outcome
        self._graph, self._made = outcome.graph, outcome.made
        with torch.no_grad():
            recorded = self._recorder.finish(outcome.made)
            self._reseedings = count_cuda_reseedings() if any(map(has_rnn_dropout, recorded.tape.operations)) else None
            self._host_generators = recorded.draws.generators if recorded.draws else ()
            self._observation.end_forward(recorded.tape, outcome.made)
            self._state = ModuleState(self._reachable, self._versions_before, recorded.tape)
            reads = self._reads_in(recorded)
            # The boundary reads all that must be complete when the forward pass ends, so that no rewrite delays it.
            written = map(self._recorder.view, persistent_writes(recorded.tape))
            self._results = list(dict.fromkeys((*recorded.tape.outputs.values(), *reads.speculations, *written)))
            graph_breaks = [*self._breaks_in(recorded, reads), *specialization.tracer.outside_calls]
            if graph_breaks:
                self._refuse(graph_breaks)
            elif len(specialization.stored) > self._stored_count:
                self._rebuild_guards()
            outputs = OutputCopier(recorded.tape.outputs, recorded.tape.buffer_bytes)(outcome.made)
        edges = EdgeTargets(specialization, outcome.graph.edges, self._hook_order)(arguments.tensors, region)
        self._output_uses = outcome.graph.output_uses()
        self._output_views = views_among([outcome.made[key] for key in outcome.differentiable])
        differentiable = [outputs[key] for key in outcome.differentiable]
        attached = with_history(differentiable, self._output_uses, self._output_views, edges, self)
        outputs |= zip(outcome.differentiable, attached, strict=True)
        self._late_hooks = LateHooks(specialization, arguments.tensors)
        self._modes = ForwardModes.current(specialization.device.type)
        self._repeatable = RepeatableForward(
            specialization,
            self._example,
            self._example.tensors,
            ScriptTensors(self._state, arguments.tensors, outputs, kept=outputs),
            self._observation.before_forward,
            self._observation.before_forward.tensors,
            self._modes,
        )
        return outcome.side_effects.apply(arguments, outputs.__getitem__, clone_tensors=False)

    def _record_backward(self, output_gradients: Gradients, *, keeps_graph: bool) -> Gradients:
        specialization, outcome = self._specialization, self._outcome
        assert outcome
        started = time.perf_counter()
        tracer, guards = specialization.tracer, specialization.guards
        try:
            given = [None if gradient is None else _copy_of(gradient) for gradient in output_gradients]
            guards_held = guards.hold()
            stores = PythonStores(specialization)
            step_calls, guarded = tracer.step_calls, (tracer.coverage, len(specialization.stored))
            generators = (*default_generators(specialization.device), *guards.generators, *self._host_generators)
            states = {generator: generator.get_state() for generator in generators}
            self._recorder.start_backward(self._results, [item for item in given if item is not None])
        except Exception as error:  # noqa: BLE001 - it becomes a graph break.
            self._refuse([own_failure(error)])
            with self._with_scripts_edits():
                return self._graph.differentiate(output_gradients, retain_graph=keeps_graph)
        with (
            self._with_scripts_edits(),
            self._recorder.active(calls_layers=False),
            guards.watching_iterators() as advanced_iterators,
        ):
            gradients = call_step(partial(self._graph.differentiate, given, retain_graph=keeps_graph))
        del given  # The check would otherwise hold a language model's largest tensor once more.
        try:
            runs_python = tracer.step_calls > step_calls
            call = self._describe(outcome, output_gradients, gradients, runs_python=runs_python)
            graph_breaks = [*call.graph_breaks, *self._graph.graph_breaks, *tracer.outside_calls]
            draws = call.reads.draws
            has_drawn = not have_states(states)
            if draws and draws.runs_in_backward and (has_drawn or set(draws.generators).difference(states)):
                graph_breaks.append(GraphBreak("its backward pass draws random numbers on the CPU"))
            elif has_drawn and any(map(is_rewind, split_passes(call.tape)[1])):
                graph_breaks.append(GraphBreak("its backward pass both repeats random numbers and draws new ones"))
            if runs_python and not guards_held:
                graph_breaks.append(CHANGED_STATE)
            elif runs_python:
                graph_breaks += specialization.review_changes(advanced_iterators, modes_may_differ=True)
                graph_breaks += stores.graph_breaks()
                if not graph_breaks and (tracer.coverage, len(specialization.stored)) != guarded:
                    self._rebuild_guards()
            self._recording_s += time.perf_counter() - started
            specialization.load_inputs(self._passed)
            if self._earlier and not graph_breaks and self._earlier.reads.values == call.reads.values:
                graph_breaks += passes_differ(self._earlier, call)
            call = replace(call, graph_breaks=tuple(graph_breaks))
            if self._checks and not graph_breaks:
                call = replace(call, observation=self._check(call, output_gradients, gradients))
        except Exception as error:  # noqa: BLE001 - it becomes a graph break.
            self._refuse([own_failure(error)])
        else:
            self._on_done(call, self._recording_s)
        return gradients

    def _describe(
        self, outcome: ForwardOutcome, output_gradients: Gradients, gradients: Gradients, *, runs_python: bool
    ) -> RecordedPasses:
        specialization, graph = self._specialization, self._graph
        names = [*(f"argument {number}" for number in range(1, len(self._inputs) + 1)), *specialization.parameters]
        name_of = {parameter: name for name, parameter in specialization.parameters.items()}
        names += [f"{name_of[weight]} in 16 bits" for weight in specialization.shared_casts]
        uses: Counter[int] = Counter()
        edges, keys = [], []
        outputs: Tensors = dict(outcome.made)
        for position, (source, gradient) in enumerate(zip(graph.edges, gradients, strict=True)):
            if gradient is None and position >= graph.certain_edge_count:
                continue
            uses[source] += 1
            key = Key("gradient", names[source] + (f" (use {uses[source]})" if uses[source] > 1 else ""))
            edges.append(source)
            keys.append(None if gradient is None else key)
            if gradient is not None:
                outputs[key] = gradient
        recorded = self._recorder.finish(outputs)
        statics = (static.untyped_storage() for static in static_inputs_of(specialization, self._example))
        persistent = {**recorded.tape.persistent, **dict(zip(sorted(recorded.input_buffers), statics, strict=True))}
        recorded = replace(recorded, tape=replace(recorded.tape, persistent=persistent))
        reads = self._reads_in(recorded)
        call = RecordedPasses(
            specialization,
            reads.without_verified_checks(recorded.tape),
            steppers=(),
            side_effects=outcome.side_effects,
            reads=reads,
            without_gradient=[],
            static_gradients={},
            differentiable=outcome.differentiable,
            output_uses=self._output_uses,
            output_views=self._output_views,
            has_separate_outputs=graph.has_separate_outputs(),
            edges=tuple(edges),
            gradient_keys=tuple(keys),
            backward_signature=BackwardSignature.of(output_gradients, specialization.device),
            reseedings=self._reseedings,
            backward_runs_python=runs_python,
            keeps_graph=backward_keeps_graph(),
            state=self._state,
            forward_modes=self._modes,
            arrival_order=graph.arrival_order,
            harmless_edits=self._edits,
            mask_counts=mask_counts(recorded.reads),
            hook_order=self._hook_order,
        )
        graph_breaks = list(self._breaks_in(recorded, reads))
        if not graph_breaks:  # Otherwise the tape may be incomplete.
            graph_breaks += map(GraphBreak, backward_causes(call, graph, output_gradients))
            graph_breaks += note_written_state(call, self._arguments)
        return replace(call, graph_breaks=tuple(graph_breaks))

    def _check(self, call: RecordedPasses, output_gradients: Gradients, gradients: Gradients) -> Check:
        computed = (gradient for gradient in gradients if gradient is not None)
        by_key = dict(zip((key for _, key in flowing_edges(call)), computed, strict=True))
        given = [gradient for gradient in output_gradients if gradient is not None]
        return self._observation.check(
            call.tape, call.reads.draws, given, by_key, self._specialization.step.description
        )

    def _reads_in(self, recorded: Recording) -> ClassifiedReads:
        trained = [parameter for parameter in self._specialization.parameters.values() if parameter.requires_grad]
        tape, inputs, draws = recorded.tape, recorded.input_buffers, recorded.draws
        return classify_with_masks(recorded.reads, lambda reads: classify_reads(tape, reads, inputs, trained, draws))

    def _breaks_in(self, recorded: Recording, reads: ClassifiedReads) -> Iterator[GraphBreak]:
        yield from (*recorded.graph_breaks, *reads.graph_breaks)
        rewinds = any(map(is_rewind, recorded.tape.operations))  # `reseedings` does not cover that.
        yield from unsupported_operations(recorded.tape, allows_rnn_dropout=not rewinds)
        if collectives_on(recorded.tape):
            yield GraphBreak("it communicates with other ranks")
        if self._hidden_writes:
            yield from self._hidden_writes.graph_breaks()

    def _rebuild_guards(self) -> None:
        self._specialization.rebuild_guards(self._arguments, self._passed)

    def _reconnect(self, arguments: Arguments, changed_inputs: Sequence[Tensor]) -> None:
        """Have the script's own backward pass go through the inner graph, and from there to the real arguments."""

        def pass_on(original: Tensor, leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            torch.autograd.backward(original, gradient, retain_graph=True)

        for original, copied, copy, version in zip(
            arguments.tensors, self._copied, self._inputs, self._input_versions, strict=True
        ):
            if tensor_version(copy) != version:
                original.copy_(copy if copied is original else copy.detach())
            elif any(changed is copy for changed in changed_inputs):
                original.data.copy_(copy.data)
            if copied is not original and copied.requires_grad:
                copied.register_post_accumulate_grad_hook(partial(pass_on, original))

    def _refuse(self, graph_breaks: Sequence[GraphBreak]) -> None:
        if self.is_wanted:
            self.is_wanted = False
            self._on_done(unrecorded_call(self._specialization, graph_breaks), 0.0)

    def _release(self) -> None:
        """Let go of the results, which only a recording of the backward pass needs."""
        self.is_wanted = False
        self._outcome = None


def static_inputs_of(specialization: Specialization, arguments: Arguments) -> list[Tensor]:
    """Return the buffers from which the specialization's tapes read their arguments, making them if need be."""
    if not specialization.inputs:
        specialization.inputs = [empty_with_strides(tensor.detach()) for tensor in arguments.tensors]
    return specialization.inputs


def _copy_of(gradient: Tensor) -> Tensor:
    """Return a copy with the same strides that begins its own storage."""
    copy = torch.empty_strided(gradient.shape, gradient.stride(), dtype=gradient.dtype, device=gradient.device)
    return load_gradient(copy, gradient)
