"""The callbacks of the recorded run, which write what the reference needs to the tape."""

import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.algorithms import Join
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpaudit.compare.events import shards, step_facts, weights
from dpaudit.compare.events.batch_data import data_among
from dpaudit.compare.events.callbacks import MODEL, Callbacks
from dpaudit.compare.events.crashes import noting_crashes
from dpaudit.compare.events.draw_facts import BATCH_NORM, generator_of
from dpaudit.compare.events.hooks import watching
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.membership import Membership
from dpaudit.compare.events.reported_numbers import POOLED, Quota, ReportedNumber
from dpaudit.compare.events.rng import HostRngState, RngDigest, seed_process
from dpaudit.compare.events.samples import has_custom_collate
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.tape import Writer
from dpaudit.compare.folder import PIPELINED, PROGRAM, Folder
from dpaudit.compare.record import writing
from dpaudit.compare.record.copies import Copies
from dpaudit.compare.record.evaluating import noting_evaluations
from dpaudit.compare.record.passes import RecordedPasses
from dpaudit.compare.record.pooling import WAITS, Pooling
from dpaudit.core import guard, taps
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import ddp as private_ddp
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private.data_parallel import data_parallel_module
from dpaudit.observe.collectives import CollectiveCall, observing_collectives
from dpaudit.observe.files import observing_files
from dpaudit.observe.loaders import LoaderPass
from dpaudit.observe.optimizers import hyperparameters
from dpaudit.processes.folder import IN_COMMAND, program_name
from dpaudit.report.records import Location

__tracebackhide__ = True


class Recorder(Callbacks):
    """The script's process on one rank. It changes no result, unless the folder asks the ranks to share draws."""

    def __init__(self, folder: Folder, session: Session) -> None:
        super().__init__()
        self._folder, self._session = folder, session
        self._tape = Writer(folder)
        self._passes = RecordedPasses(self._tape, self.datasets)
        self._pooling = Pooling(self._tape)
        self._rank_and_world_size = Membership()
        self._is_under_join = False  # under join(), any rank may be the last that still steps
        self._devices: list[int] = []  # of the DataParallel whose replicas are running
        self._rng_digest: RngDigest | None = None  # as the latest batch came
        self._has_called = False
        self._called: WeakSet[nn.Module] = WeakSet()  # in this step
        self._evaluated: WeakSet[nn.Module] = WeakSet()  # likewise
        self._trained: weights.Tensors = {}
        self._shared_draws = 0
        self._quota = Quota()
        self._stages: WeakSet[nn.Module] = WeakSet()  # of a pipeline, on this rank
        self._copies = Copies(folder, self.models, self._rank_and_world_size, lambda: self._has_the_weights)
        self._further_parts = 0  # of the steps so far, each of which has a window of its own
        self._only_makes_state = False  # the running step, which then counts as a part of the first

    @property
    def step(self) -> int:
        return self._tape.window.number + 1 - self._further_parts

    @property
    def _has_the_weights(self) -> bool:
        """Whether this rank writes the tensors that are not sharded. Usually rank 0 does so for all."""
        return self._is_under_join or bool(self._stages) or not self._rank_and_world_size()[0]

    def on_error(self, error: Exception) -> None:
        self._session.note(guard.failure("the recording for the comparison", error))
        for number in (self._tape.window.number, self._tape.window.number + 1):  # the reference looks one window ahead
            self._folder.put(f"window-{self._rank_and_world_size()[0]}-{number}", None)

    def _close_window(self, is_last: bool = False) -> None:
        self._tape.add("randomness", HostRngState())
        rank, world_size = self._rank_and_world_size()
        is_first_window = self.step == 1
        self.is_over |= not self._tape.close_window(rank, world_size, is_last)
        if is_first_window and not rank and IN_COMMAND in os.environ:
            if self.is_over:
                reason = "of a command's programs only the first that trains is compared; give it a command of its own"
                self._session.skip(f"the comparison of {program_name()}", reason)
            else:
                self._folder.put(PROGRAM, program_name())
        self._shared_draws, self._quota = 0, Quota()

    @property
    def _is_side_step(self) -> bool:
        """Whether this program of a command has only called a model on one device, as one that prepares data does."""
        is_parallel = self._rank_and_world_size()[1] > 1 or "replicas" in self._tape.window.events
        return IN_COMMAND in os.environ and self.step == 1 and not is_parallel

    def _send_state(self, tensors: weights.Tensors) -> None:
        """Write sketches of the weights and buffers, and the values of those that changed outside the optimizer."""
        tensors = self.models.within(self._stages, tensors) if self._stages else tensors
        parts = self._copies.parts(tensors := self._copies.of_state(tensors))
        whole = {name: tensor for name, tensor in tensors.items() if name not in parts}
        sketches, changed = self.models.changed(weights.read(whole))
        # One rank cannot tell whether another's shard has changed.
        sent = shards.for_tape({name: tensors[name] for name in (*changed, *parts)}, self._has_the_weights)
        self._tape.add("state", sketches if self._has_the_weights else {}, sent)

    def _send_weights(self, key: Hashable, tensors: weights.Tensors) -> None:
        """Write these tensors, and remember their sketches so that they do not count as changed state."""
        self.models.changed(weights.read(tensors))
        self._tape.add(key, value=shards.for_tape(tensors, self._has_the_weights))

    def on_model_found(self, name: str) -> None:
        self._send_weights(("model", name), self._copies.of_state(self.models.tensors(name)))

    def _rng_digest_if_changed(self) -> RngDigest | None:
        """Return the RNG digest if Python or NumPy has drawn since the latest batch came, or else None."""
        digest = None if self._rng_digest is None else HostRngState().digest
        return None if digest == self._rng_digest else digest

    def on_model_call(self, model: nn.Module, inputs: list[Tensor]) -> None:
        self._has_called = True
        self._called.add(model)
        self._rank_and_world_size()
        if self.step == 1 and model not in self._stages and private_dtensor.in_pipeline():
            self._stages.add(model)
            self._folder.claim(PIPELINED)
            self._send_weights("stage", self.models.within([model], self.models.tensors()))
        if data := data_among(inputs):
            if torch.is_grad_enabled():
                self.on_data_used(MODEL, data, None)
            if not (torch.is_grad_enabled() and model.training):
                self._passes.evaluated()
                writing.record_evaluation(self._tape, data)
                self._pooling.on_evaluation(data)
        if not model.training and self.models.statistics and model not in self._evaluated:
            self._evaluated.add(model)
            self._send_running_statistics(model)

    def _send_running_statistics(self, model: nn.Module) -> None:
        """Write the statistics with which rank 0 evaluates this model, since the ranks may have averaged them."""
        rank, world_size = self._rank_and_world_size()
        if world_size > 1 and not rank:
            statistics = self.models.running_statistics(self.models.within([model], self.models.tensors()))
            self._tape.add((weights.EVALUATED_STATISTICS, min(statistics, default="")), value=weights.read(statistics))

    def on_model_return(self, outputs: list[Tensor]) -> None:
        """Write the size of the BatchNorm statistics, once in a window that has an evaluation."""
        events = self._tape.window.events
        if self.models.statistics and "evaluation" in events and "statistics" not in events:
            tensors = {name: tensor for name, tensor in self.models.tensors().items() if name in self.models.statistics}
            self._tape.add("statistics", sum(weights.norms(tensors).values()))

    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        writing.record_data(self._tape, operation, data, self._rng_digest_if_changed())

    def on_traced_result(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None:
        writing.record_result(self._tape, operation, summary)

    def on_operation(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        self._pooling.on_operation(operation, operands, written, result)

    def after_backward(self) -> None:
        self._tape.window.backwards += 1
        self._passes.backward()

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._tape.await_reference():
            self.is_over = True
            return
        tensors, facts = self.models.tensors(), self.facts
        self._copies.refresh()
        self._further_parts += facts.continues
        if not facts.continues:  # between the parts of a step, a rank has only its own shard's new values
            self._send_state(tensors)
        trained = self.models.trained(optimizer, tensors)
        self._trained = self._copies.of_step(trained)
        if loose := self._copies.loose(trained, tensors):
            self._tape.add("loose", shards.shared_storages(tensors), weights.read(loose))
        facts.is_sharded = any(map(private_dtensor.is_sharded, trained.values()))
        facts.trained, facts.groups = tuple(trained), step_facts.groups_of(optimizer, trained)
        facts.settings, facts.rng_digest = hyperparameters(optimizer), self._rng_digest_if_changed()
        facts.position = self._passes.position
        if self._rank_and_world_size()[1] > 1:
            used = self.models.within(self._called, tensors).items()
            whole = {
                name: tensor
                for name, tensor in used
                if name not in self.models.statistics and not private_dtensor.is_sharded(tensor)
            }
            facts.norms = weights.norms(weights.read(whole))
            if self.models.statistics:
                self._tape.add(weights.OWN_STATISTICS, value=weights.read(self.models.running_statistics(tensors)))
        self._evaluated.clear()
        self._called.clear()
        self._only_makes_state = step_facts.only_makes_state(optimizer, facts, self.step)
        self._tape.add("step", facts, shards.for_tape(self._trained, self._has_the_weights, gradients=True))

    def after_step(self, optimizer: Optimizer) -> None:
        self._send_weights("weights", self._trained)
        self._trained = {}
        self._close_window()
        self._further_parts += self._only_makes_state and not self.facts.continues

    def _skip_step_after_join(self, *unused: Any) -> None:
        """Close an empty window: under ``join()`` this rank has run out of data, while the others step."""
        self.is_over = not self._tape.await_reference()
        self._close_window()

    def _on_collective(self, call: CollectiveCall) -> None:
        """Note the dtype in which a communication hook sends gradients, and a collective that may pool a metric."""
        events = self._tape.window.events
        if private_autograd.in_backward():
            self.note_dtypes(*(tensor.dtype for tensor in call.inputs))
            if self.is_traced:
                self.facts.compression_error += sum(map(writing.half_precision_error, call.inputs))
            return
        self._pooling.on_collective(call, self.in_model)
        if "evaluation" in events and not (call.by_ddp or any(event.facts for event in events.get(POOLED, ()))):
            self._tape.add(POOLED, None if call.operation == "barrier" else here())  # after which files may be read

    def _common_seed(self) -> int:
        """Return the next seed of a sequence that is the same on every rank."""
        self._shared_draws += 1
        return zlib.crc32(repr((self._folder.seed, self.step, self._shared_draws)).encode())

    def on_draw(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None:
        if self._folder.shares_draws and result.numel() == 1 and torch.is_grad_enabled():
            state = (generator := generator_of(result)).get_state()
            generator.manual_seed(self._common_seed())
            result.copy_(again())
            generator.set_state(state)
        writing.record_draw(self._tape, name, result, self._replica())

    def on_batch_norm(self, values: Tensor) -> list[Tensor | None]:
        writing.record_rows(self._tape, BATCH_NORM, values, self._replica())
        return []

    def on_pairing(self, operation: str, values: Tensor) -> list[Tensor | None]:
        writing.record_rows(self._tape, operation, values, self._replica())
        return []

    def _replica(self) -> int:
        """Return the number of the DataParallel replica that this thread runs, or 0."""
        current = torch.cuda.current_device() if self._devices else None
        return self._devices.index(current) if current in self._devices else 0

    def _apply_replicas(self, method: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        with self._replicas_on(wrapper.device_ids):
            return method(*args, **kwargs)

    def _applying_replicas(self, original: Any) -> Any:
        """Return ``parallel_apply`` for the function ``data_parallel``, which has no wrapper to ask for its devices."""

        def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
            with self._replicas_on(devices) if devices and not self._devices else nullcontext():
                return original(modules, inputs, kwargs_tup, devices)

        return parallel_apply

    @contextmanager
    def _replicas_on(self, devices: Iterable[int]) -> Iterator[None]:
        self._devices = list(devices)
        self._tape.add("replicas", len(self._devices))
        try:
            yield
        finally:
            self._devices = []

    def on_loader_length(self, loader: DataLoader[Any], length: int) -> int:
        self._passes.on_loader_length(loader, length)
        return length

    def drew(self, loader_pass: LoaderPass, indices: Any) -> Any:
        self._passes.drew(loader_pass, indices)
        return indices

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Load the script's batch, write it, and return it."""
        if not self.start():
            return load()
        try:
            with self.unwatched():
                batch = load()
        except StopIteration:
            with self.working():
                self._passes.stopped(loader_pass)
            raise
        with self.working():
            if self._folder.shares_draws and torch.is_grad_enabled():
                HostRngState.seed(self._common_seed())
            self._rng_digest = self._passes.delivered(loader_pass, batch).digest
        return batch

    def on_state_loaded(self, keys: Any) -> None:
        prefixed = {key.replace("module.", "", 1) for key in chain(keys.missing_keys, keys.unexpected_keys)}
        is_prefixed = len(prefixed) < len(keys.missing_keys) + len(keys.unexpected_keys)
        self._tape.add(("load", here()), (len(keys.missing_keys), is_prefixed))

    def before_unscale(self, gradients: weights.Tensors) -> None:
        self.on_overflow_check(not weights.are_finite(gradients))

    def on_overflow_check(self, overflows: bool) -> bool:
        self._tape.add("overflow", overflows)
        self.has_overflowed |= overflows
        return overflows

    def on_report(self, place: Location | None, numbers: Iterator[ReportedNumber], tensors: list[Tensor]) -> None:
        self._rank_and_world_size()
        self._pooling.on_converted(tensors)
        writing.record_numbers(self._tape, place, (number for _, number in self._quota.admit(place, numbers)))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block, and write a last window with what follows the last optimizer step."""

        def joining(*unused: Any) -> None:
            self._is_under_join = True

        patches = [
            Patch(Join, "__enter__", self.after(joining)),
            Patch(*private_ddp.SHADOW_REDUCTION, self.after(self._skip_step_after_join)),
            Patch(data_parallel_module, "parallel_apply", self._applying_replicas),
        ]
        with (
            watching(self),
            patched(patches),
            observing_collectives(self.guarded(self._on_collective)),
            observing_files(self.guarded(self._pooling.on_file_written)),
            patched_on_import((*wait, self.after(self._pooling.on_wait)) for wait in WAITS),
            taps.tap(nn.DataParallel, "parallel_apply", self._apply_replicas),
            self._passes.samples.keeping(has_custom_collate),
        ):
            try:
                yield
            finally:
                if (self._has_called or self.step > 1) and not (self.is_idle or self._is_side_step):
                    with self.working():
                        self._tape.await_reference()
                        self._send_state(self.models.tensors())
                        if not self._rank_and_world_size()[0]:
                            self.read_written_files()
                        self._close_window(is_last=True)
                self.is_over = True


@contextmanager
def recording(folder: Folder, session: Session, recorder_class: type[Recorder]) -> Iterator[None]:
    """Seed this rank's generators, and record the block on the tape."""
    seed_process(folder.seed)
    with recorder_class(folder, session).recording(), noting_crashes(folder, session), noting_evaluations(folder):
        yield
