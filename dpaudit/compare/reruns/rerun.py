"""Base class of the reshuffle's runs. It takes out what may rightly depend on a sample's place or rank.

A random draw gives every sample the same value, and BatchNorm uses its running statistics.
"""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from dpaudit.compare.events import weights
from dpaudit.compare.events.batch_data import data_among
from dpaudit.compare.events.callbacks import MODEL, Callbacks
from dpaudit.compare.events.draw_facts import generator_of
from dpaudit.compare.events.hooks import watching
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.membership import Membership
from dpaudit.compare.events.reported_numbers import ReportedNumber
from dpaudit.compare.events.rng import HostRngState, seed_process
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.folder import Folder, rerun_name
from dpaudit.compare.rerun_evidence import Division, RankRerun, RerunStep, TracedResult
from dpaudit.core import guard, taps
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.observe.loaders import LoaderPass
from dpaudit.report.records import Location
from dpaudit.sandbox import fixed_draws

__tracebackhide__ = True

_FIXED_DRAWS = dict.fromkeys(["uniform_", "normal_", "normal"], fixed_draws.MIDDLE)  # any other draw gives 1
_CHOICES = ("randperm", "multinomial")


@dataclass
class LoadedPass:
    """What goes on the tape with each batch of a pass. ``trained`` is set once one of them has fed a backward."""

    dataset: Hashable
    trained: bool = False


class Rerun(Callbacks):
    """The script's process on one rank, in one of the reshuffle's runs."""

    def __init__(self, folder: Folder, division: Division, session: Session) -> None:
        super().__init__()
        self.folder, self.division, self._session = folder, division, session
        self.membership = Membership()
        self.steps: list[RerunStep] = []
        self.trained_datasets: set[Hashable] = set()
        self.has_loader = False  # a DataLoader gives the batches
        self._is_in_pass = False  # it has given one, and has more
        self._results: list[TracedResult] = []  # of this step
        self._rows = 0  # of the latest model input
        self._replicas = 1
        self._host_rng: HostRngState | None = None  # the rank's own, while all ranks draw alike

    @property
    def step(self) -> int:
        return len(self.steps) + 1

    @property
    def feeds_by_hand(self) -> bool:
        """Whether the data is recorded where it is used. A pipeline's stages see only micro-batches."""
        return not (self.has_loader or private_dtensor.in_pipeline())

    @property
    def is_before_backward(self) -> bool:
        """Whether a training batch has come, and its backward has not."""
        return self._host_rng is not None

    def buffers(self) -> weights.Tensors:
        """Return the models' tensors that are not parameters."""
        return {name: tensor for name, tensor in self.models.tensors().items() if not isinstance(tensor, nn.Parameter)}

    def take_results(self) -> tuple[TracedResult, ...]:
        """Return the traced results of this step, and forget them."""
        results, self._results = tuple(self._results), []
        return results

    def save(self) -> None:
        """Put the record so far in the folder. The command ends the job once every rank is done."""
        rank, world_size = self.membership()
        datasets = frozenset(self.trained_datasets)
        record = RankRerun(world_size, self._replicas, tuple(self.steps), datasets, self.is_over)
        self.folder.put(rerun_name(self.division, rank), record)

    def on_error(self, error: Exception) -> None:
        self._session.note(guard.failure("the reshuffle", error))
        self.save()

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Load the script's batch, and return what ``batch_to_use`` makes of it."""
        if not self.start() or (loader := loader_pass.loader) is None or not torch.is_grad_enabled():
            return load()
        self._is_in_pass = False
        with self.unwatched():
            batch = load()
        with self.working():
            batch = self.batch_to_use(loader_pass, loader, batch)
            self.has_loader = self._is_in_pass = True
            self._draw_alike()
        return batch

    @abstractmethod
    def batch_to_use(self, loader_pass: LoaderPass, loader: DataLoader[Any], loaded: Any) -> Any:
        """Return the batch that the script gets in place of the one that it has loaded."""

    def _draw_alike(self) -> None:
        """Give Python's and NumPy's generators the same state on all ranks until the backward, as for mixup's ratio."""
        self._host_rng = self._host_rng or HostRngState()
        HostRngState.seed(self._common_seed)

    @property
    def _common_seed(self) -> int:
        return zlib.crc32(repr((self.folder.seed, self.step)).encode())

    def after_backward(self) -> None:
        if self._host_rng:
            self._host_rng.restore()
        self._host_rng = None

    def on_model_call(self, model: nn.Module, inputs: list[Tensor]) -> None:
        self.membership()
        if torch.is_grad_enabled() and (data := data_among(inputs)):
            self._rows = len(data[0])
            if not self.is_before_backward:
                self._draw_alike()
            self.on_data_used(MODEL, data, None)

    def on_traced_result(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None:
        has_samples = result.ndim and self._rows and not len(result) % self._rows
        if (has_samples and "empty" not in operation) or (summary.size == 1 and result.requires_grad):
            self._results.append(TracedResult(here(), operation, summary.size, summary.total, summary.squares))

    def on_draw(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None:
        if not (self.in_model or self._is_in_pass or self.is_before_backward) or not result.numel():
            return  # it may be making up the data, or choosing the samples
        if name in _CHOICES:
            result.copy_(torch.arange(result.shape[-1], device=result.device))
        elif name == "random_":  # only the draw itself knows its range
            state = (generator := generator_of(result)).get_state()
            generator.manual_seed(self._common_seed)
            result.fill_(again().flatten()[0].item())
            generator.set_state(state)
        else:
            result.fill_(_FIXED_DRAWS.get(name, 1))

    def on_batch_norm(self, values: Tensor) -> list[Tensor | None]:
        return []

    def on_loader_length(self, loader: DataLoader[Any], length: int) -> int:
        return length

    def on_state_loaded(self, keys: Any) -> None:
        """Do nothing: both runs load alike."""

    def before_unscale(self, gradients: weights.Tensors) -> None:
        """Note a step that will be skipped. If only one run does so, that shows in its number of backward passes."""
        self.has_overflowed |= not weights.are_finite(gradients)

    def on_report(self, place: Location | None, numbers: Iterator[ReportedNumber], tensors: list[Tensor]) -> None:
        """Do nothing: a rank's own metrics rightly change with its samples."""

    def _count_replicas(self, method: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
        self._replicas = max(self._replicas, len(wrapper.device_ids))
        return method(*args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Seed this rank, and watch the block."""
        seed_process(self.folder.seed)
        with (
            watching(self),
            patched([Patch(torch, "batch_norm", _with_running_statistics)]),
            taps.tap(nn.DataParallel, "parallel_apply", self._count_replicas),
        ):
            try:
                yield
            finally:
                if self.steps and not self.is_idle:
                    self.is_over = True
                    self.save()


def _with_running_statistics(original: Any) -> Any:
    def batch_norm(values: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
        if mean is None:
            like = values if weight is None else weight
            mean, variance = like.new_zeros(values.shape[1]), like.new_ones(values.shape[1])
        return original(values, weight, bias, mean, variance, False, *rest)

    return batch_norm
