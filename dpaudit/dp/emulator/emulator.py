"""Runs a model in three ways: on the whole batch, through its DataParallel, and on chunks of the audit's choosing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from dpaudit.core.batch import Batch
from dpaudit.dp import wrappers
from dpaudit.dp.emulator.execution import Execution
from dpaudit.dp.emulator.prepared import PreparedModel
from dpaudit.dp.emulator.runs import Run, Setup
from dpaudit.sandbox.sandbox import collector_paused
from dpaudit.virtual import turns


class Emulator(PreparedModel):
    """A sandboxed model that can be run again and again. Each run starts from the same state and returns a ``Run``."""

    def whole(self, batch: Batch, setup: Setup, before: Callable[[Execution], None] | None = None) -> Run:
        """Run the batch on one device. ``before`` may run the model first, to change the state that it starts from."""
        with self._execution(setup, 1) as execution:
            if before:
                before(execution)
            execution.on_one_device(batch)
        execution.run.forwards = execution.run.forwards[-1:]
        execution.run.output = execution.run.forwards[0].output
        return execution.run

    def split(self, batch: Batch, setup: Setup, wrapper: nn.DataParallel[Any] | None = None, dim: int = 0) -> Run:
        """Run the DataParallel's own forward on virtual GPUs, or that of another ``wrapper`` with this ``dim``."""
        count, dim = self.target.replicas, dim if wrapper else self.target.dim
        twin = wrappers.copy_on_devices(wrapper or self.target.wrapper, self.module, count, dim)
        try:
            with self._execution(setup, count) as execution:
                execution.through(twin, batch)
        except turns.WouldWait:
            self.replicas_wait = True
            return self.split(batch, setup, wrapper, dim)
        run = execution.run
        if run.gathered and not run.forwards and (chunks := self._chunks_in_own_threads(twin, batch, setup)):
            return replace(self.parts(chunks, setup), output=run.output, gathered=True)
        return run

    def _chunks_in_own_threads(self, twin: nn.DataParallel[Any], batch: Batch, setup: Setup) -> list[Batch]:
        """Return the arguments of replicas that a subclass runs without ``parallel_apply``, where we cannot follow."""
        replicas: list[nn.Module] = []
        given: dict[nn.Module, Batch] = {}

        def replicate(*args: Any, **kwargs: Any) -> list[nn.Module]:
            replicas[:] = type(twin).replicate(twin, *args, **kwargs)
            return list(replicas)

        def keep(replica: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given[replica] = Batch(args, kwargs).with_tensors(lambda _, tensor: tensor.detach().clone())

        vars(twin)["replicate"] = replicate
        with (
            self._execution(setup, self.target.replicas) as execution,
            self.module.register_forward_pre_hook(keep, prepend=True, with_kwargs=True),
        ):
            execution.through(twin, batch)
        return [given[replica] for replica in replicas if replica in given]

    def parts(self, chunks: Sequence[Batch], setup: Setup, first: int = 0) -> Run:
        """Run each chunk in a replica, with no scatter and no gather. ``first`` is the first chunk's device index."""
        with self._execution(setup, max(self.target.replicas, first + len(chunks))) as execution:
            for index, chunk in enumerate(chunks, first):
                execution.run.chunks.append(chunk)
                if setup.no_replicas or self.replicas_wait:  # such a replica cannot run by itself
                    execution.run_replica(0, self.module, *execution.fresh(chunk, 0, is_chunk=True))
                else:
                    replica = nn.parallel.replicate(self.module, [index], not self.grad)[0]
                    execution.run_replica(index, replica, *execution.fresh(chunk, index, is_chunk=True))
        return execution.run

    @contextmanager
    def _execution(self, setup: Setup, count: int) -> Iterator[Execution]:
        """Yield a run in progress. Afterwards collect its writes and gradients, and restore the model."""
        execution = Execution(self, setup, count)
        self.writes.spot = execution.probe.spot
        try:
            with (
                collector_paused(),
                turns.waits_seen,
                self.writes.watching(),
                execution.probe,
                execution.as_the_caller(),
            ):
                yield execution
        finally:
            run = execution.run
            run.writes = self.writes.roll_back()
            run.changes = self.snapshot.restore()
            self.restore_gradients()
            leaves = {
                name: leaf for name, leaf in (self.tensors | execution.input_leaves).items() if leaf.requires_grad
            }
            run.gradients = {name: leaf.grad for name, leaf in leaves.items()}
            for leaf in leaves.values():
                leaf.grad = None
            for callback in ("run_replica", "apply_replicas"):  # they would keep the run's tensors in a cycle
                vars(execution.probe).pop(callback, None)
        run.failure = next((forward.failure for forward in run.forwards if forward.failure), run.failure)
