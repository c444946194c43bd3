"""Carries out one run: calls each forward and its backward, and records what they leave behind."""

import copy
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.core import frames, numerics, taps, trees
from dpaudit.core.batch import Batch, shape_of
from dpaudit.core.patches import patched
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import data_parallel as private_data_parallel
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.tensors import is_dense
from dpaudit.dp import wrappers
from dpaudit.dp.emulator.prepared import PreparedModel
from dpaudit.dp.emulator.probe import Probe, module_name
from dpaudit.dp.emulator.runs import Forward, Run, Setup
from dpaudit.dp.emulator.trace import Trace
from dpaudit.dp.evidence import Failure, Spot
from dpaudit.ops.checks import checker
from dpaudit.report import wording
from dpaudit.sandbox.backward import backward
from dpaudit.sandbox.collectives import collectives_refused
from dpaudit.sandbox.fixed_draws import MIDDLE
from dpaudit.sandbox.writes import address
from dpaudit.virtual import turns
from dpaudit.virtual.tags import DeviceTag, set_tag

OUT_OF_MEMORY = (torch.cuda.OutOfMemoryError, MemoryError)


class Execution:
    """One run in progress, which fills in ``run``."""

    def __init__(self, sandbox: PreparedModel, setup: Setup, count: int) -> None:
        self.sandbox, self.setup, self.run = sandbox, setup, Run()
        self.probe = Probe(sandbox, setup, count, self.run_replica)
        self._is_split = False
        self._outputs: list[tuple[Forward, dict[KeyPath, Tensor]]] = []  # that are still to get their gradients
        self._leaves = [tensor for tensor in sandbox.tensors.values() if tensor.requires_grad]
        self.input_leaves: dict[str, Tensor] = {}  # of the whole batch, by path

    def fresh(self, batch: Batch, index: int | None, is_chunk: bool = False) -> Batch:
        """Return copies of the inputs on a virtual GPU or, for None, where the DataParallel would find them."""

        def copied(path: KeyPath, tensor: Tensor) -> Tensor:
            stays = path in self.sandbox.host_inputs if index is None else path[-1] == "batch_sizes" and tensor.is_cpu
            twin = tensor.detach().to(tensor.device if stays else self.sandbox.backing, copy=True)
            if self.setup.jitter:
                self.probe.add_jitter([twin])
            if path in self.sandbox.differentiable_inputs:
                self._leaves.append(twin.requires_grad_())
                if not is_chunk and is_dense(twin):
                    self.input_leaves[str(path)] = twin
                twin = twin.clone()
            is_certain = index is not None or not self.setup.copied_chunks  # scatter copies what it is not sure of
            set_tag(tag_carrier(twin), DeviceTag(None if stays else index or 0, str(path), is_certain))
            return twin

        with no_function_modes():
            return batch.with_tensors(copied)

    def on_one_device(self, batch: Batch) -> None:
        """Run one forward on the whole batch."""
        target = self.sandbox.target
        module: Any = self.sandbox.module
        if self.setup.through_wrapper:
            module = wrappers.forward_of(wrappers.copy_on_devices(target.wrapper, module, 1, target.dim))
        elif self.setup.jitter and self.setup.jitter_in_replica:
            module = wrappers.copy_on_devices(target.wrapper, module, 1, target.dim).replicate(module, [0])[0]
        self._forward(Forward(batch), module, self.fresh(batch, 0))

    def through(self, twin: nn.DataParallel[Any], batch: Batch) -> None:
        """Run a DataParallel's forward, keeping the chunks that its scatter makes and any failure."""
        run, self._is_split = self.run, True
        apply = self._run_together if self.sandbox.replicas_wait else self.probe.apply_replicas

        def observed(original: Any, replicas: Any, inputs: Any, kwargs: Any, devices: Any) -> Any:
            with no_function_modes():
                chunks = wrappers.chunks_of(inputs, kwargs)
                run.chunks = [chunk.with_tensors(lambda _, tensor: tensor.detach().clone()) for chunk in chunks]
            return apply(original, replicas, inputs, kwargs, devices)

        # Below the wrapper's own method, whose arguments a subclass may have changed.
        vars(self.probe)["apply_replicas"] = observed
        try:
            with patched(wrappers.early_imports(type(twin))):
                run.output = wrappers.forward_of(twin)(*(fresh := self.fresh(batch, None)).args, **fresh.kwargs)
            run.gathered = not any(forward.failure for forward in run.forwards)
        except OUT_OF_MEMORY:
            raise
        except Exception as error:
            run.failure = Failure("gather" if run.forwards else "scatter", wording.error(error))

    def run_replica(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one replica on its virtual GPU, and return its output."""
        forward = self._replica(index, module, args, kwargs)
        self._note_writes(forward)
        return forward.output

    def _run_together(self, original: Any, modules: Sequence[Any], inputs: Any, kwargs_tup: Any, devices: Any) -> Any:
        """Run replicas that wait for each other in a thread each, with one backward, as their graphs are joined."""
        sandbox, order = self.sandbox, turns.Turns(len(modules))

        def in_thread(index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Forward:
            execution = copy.copy(self)
            execution.probe = copy.copy(self.probe)
            execution.probe.start_thread()
            with ExitStack() as stack:
                for manager in (taps.paused(), collectives_refused(), sandbox.writes.watching()):
                    stack.enter_context(manager)
                if not execution.probe.on_cpu:
                    stack.enter_context(checker.OpChecks(fatal_only=True))
                stack.enter_context(execution.probe.serving_this_thread())
                stack.enter_context(execution.as_the_caller())
                return execution._replica(index, module, args, kwargs)

        with ThreadPoolExecutor(len(modules)) as threads:
            calls = zip(modules, wrappers.chunks_of(inputs, kwargs_tup), strict=True)
            started = [
                threads.submit(order.run, position, in_thread, position, module, *chunk)
                for position, (module, chunk) in enumerate(calls)
            ]
        forwards = [future.result() for future in started]
        stranded = [forward for forward in forwards if isinstance(forward.error, turns.ReplicasDeadlocked)]
        if any(forward.error and not isinstance(forward.error, turns.ReplicasDeadlocked) for forward in forwards):
            for forward in stranded:  # by the replica that raised
                forward.error = forward.failure = None
        self.probe.begin(forwards[0])
        self._backward()
        self.probe.begin(None)
        self._note_writes(forwards[0])
        return [forward.output for forward in forwards]

    @contextmanager
    def as_the_caller(self) -> Iterator[None]:
        """Enter the caller's grad mode and autocast. Whichever device that autocast is for, it stands for the GPUs'."""
        dtype = self.sandbox.autocast
        with (
            torch.set_grad_enabled(self.sandbox.grad),
            torch.autocast(self.probe.kind, dtype) if dtype else nullcontext(),
        ):
            yield

    def _replica(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Forward:
        number = len(self.run.forwards)
        given = Batch(tuple(args), kwargs)
        forward = Forward(self.run.chunks[number] if number < len(self.run.chunks) else given, index, number)
        if self.setup.restore_parameters:
            private_data_parallel.give_back_parameters(module)
        else:
            private_data_parallel.watch_parameters(
                module, lambda: forward.parameter_reads.append(self.probe.spot("parameters"))
            )
        with self.probe.replica(index):
            self._forward(forward, module, given)
        return forward

    def _note_writes(self, forward: Forward) -> None:
        """Record what a replica wrote, and undo what the next replica must not see."""
        sandbox = self.sandbox
        written = sandbox.writes.pending()
        forward.parameter_writes = [
            written[name] for name in written if isinstance(sandbox.tensors.get(name), nn.Parameter)
        ]
        with no_function_modes():
            forward.writes = sandbox.writes.roll_back(lambda name: self.setup.isolate_state or name in sandbox.tensors)
            forward.changes = sandbox.snapshot.restore() if self.setup.isolate_state else sandbox.snapshot.changes()

    def _forward(self, forward: Forward, module: Any, batch: Batch) -> None:
        """Call the module, run its backward, and record the output or the exception in ``forward``."""
        sandbox, setup = self.sandbox, self.setup
        self.run.forwards.append(forward)
        if setup.traced:
            with no_function_modes():
                forward.trace = Trace(batch.tensors(), lambda tensor: address(tensor) in sandbox.addresses)
        if setup.draw != MIDDLE:
            sandbox.random.draw_constantly(setup.draw)
        self.probe.begin(forward)
        is_together = self._is_split and sandbox.replicas_wait
        try:
            with setup.checks or nullcontext():
                with nullcontext() if is_together else turns.alone(expects_others=self._is_split):
                    output = module(*batch.args, **batch.kwargs)
                if forward.replica is None and not setup.jitter:
                    self._note_left_in(batch, forward)
                self._keep(forward, output)
                if not is_together:  # at once, so that only one replica's activations are alive
                    self._backward()
        except OUT_OF_MEMORY:
            raise
        except Exception as error:
            forward.error, forward.failure = (
                error,
                Failure("replica", wording.error(error), _spot_of(error), forward.replica),
            )
            traceback.clear_frames(error.__traceback__)
        finally:
            self.probe.begin(None)
            with no_function_modes():
                forward.made_generator = sandbox.random.made_generator
                forward.draws = sandbox.random.restore(list(map(shape_of, forward.inputs.tensors().values())))

    def _note_left_in(self, batch: Batch, forward: Forward) -> None:
        """Record the arguments that forward changed. ``batch`` is the copy of its inputs that it worked on."""
        with private_dispatcher.unobserved():
            given = forward.inputs.tensors()
            for path, tensor in batch.scattered().items():
                if not is_dense(tensor):  # a subclass's operators, such as a jagged tensor's, would crash the process
                    continue
                old = given.get(path)
                if old is None or shape_of(old) != shape_of(tensor) or numerics.gap(tensor, old, 0).outliers:
                    forward.left_in_inputs[path] = tensor.detach()
                    if forward.trace and (node := forward.trace.node_of(tensor)):
                        forward.trace.left_in_inputs[path] = node

    def _keep(self, forward: Forward, output: Any) -> None:
        """Store a detached copy of the output in ``forward``, and queue its tensors for backward."""
        with no_function_modes():
            tensors = trees.tensors(output, OUTPUT)
            forward.on_host = frozenset(
                path for path, tensor in tensors.items() if self.probe.tag_of(tensor).index is None
            )
            if forward.trace:
                forward.trace.outputs = {
                    path: node for path, tensor in tensors.items() if (node := forward.trace.node_of(tensor))
                }

            def value(path: KeyPath, node: Any) -> Any:
                if not isinstance(node, Tensor):
                    return node
                # An output may be the model's own memory, which is about to be rolled back.
                kept = node.detach().clone() if self.sandbox.writes.guards(node) else node.detach()
                if tag_carrier(kept) is not tag_carrier(node):
                    set_tag(tag_carrier(kept), self.probe.tag_of(node))
                return kept

            forward.output = trees.mapped(output, OUTPUT, value)
        self._outputs.append((forward, tensors))

    def _backward(self) -> None:
        """Send the setup's output gradients back through the queued outputs."""
        gradient_for, pairs = self.setup.grad_output_for, []
        with no_function_modes():
            for forward, tensors in sorted(self._outputs, key=lambda kept: kept[0].number):
                wanted = [
                    (tensor, gradient_for(path, tensor, forward))
                    for path, tensor in tensors.items()
                    if gradient_for and tensor.requires_grad
                ]
                pairs += [(tensor, gradient) for tensor, gradient in wanted if gradient is not None]
        self._outputs.clear()
        if pairs:
            try:
                with torch.autocast(self.probe.kind, enabled=False):
                    forward.backward_suspects += backward(pairs, self._leaves, self._intercepting)
            except OUT_OF_MEMORY:
                raise
            except Exception as error:
                forward.backward_error = wording.error(error)
                forward.backward_suspects.insert(0, _spot_of(error))

    @contextmanager
    def _intercepting(self, is_needed: bool) -> Iterator[None]:
        """Pause the write log and the checks of operations in a backward that needs neither and has no hooks."""
        is_needed = is_needed or any(forward.backward_suspects for forward in self.run.forwards)
        with self.sandbox.writes.needed(is_needed), checker.paused(not is_needed):
            yield


def _spot_of(error: BaseException) -> Spot:
    """Return the line and the module at which an exception was raised."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Spot(frames.location(frames.error_site(error)), module_name(reversed(stack)))
