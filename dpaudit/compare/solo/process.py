"""The inside of a solo run: disturbs the evaluations' outputs, and notes the numbers that the script then reports."""

import os
import time
import zlib
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from dpaudit.compare.events import clocks, metric_sinks, weights, written_files
from dpaudit.compare.events.lines import calling_line, here
from dpaudit.compare.events.reported_numbers import Quota, ReportedNumber
from dpaudit.compare.events.rng import seed_everything
from dpaudit.compare.evidence import MetricKey
from dpaudit.compare.folder import Folder
from dpaudit.compare.reference import one_device
from dpaudit.compare.solo import variables
from dpaudit.compare.solo.task import BEGUN, OBSERVED, RATES, READINGS, Observed, Reading, Readings, SoloRates, Task
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.optimizers import StepParts, hyperparameters, observing_optimizers, skips_step
from dpaudit.report.records import Location

__tracebackhide__ = True

LEAST_PAUSE, PAUSE_SHARE = 0.3, 0.1  # seconds, and of the time so far
KEPT_SHARE = 0.5  # of each layer's output. Noise makes up the rest of its size, so that deep models do not overflow.
LEAST_NOISE = 1.0  # a new model's logits are nearly zero, and noise of their size would hardly move its loss


class _Probe:
    """Carries out a ``Task`` in the process that trains.

    A run without a noise seed does the same arithmetic with a weight of zero, so it takes the same time and memory.
    """

    def __init__(self, folder: Folder, task: Task) -> None:
        self._folder, self._task = folder, task
        self._generator = torch.Generator().manual_seed(task.noise_seed or 0)
        self._evaluated: nn.Module | None = None  # the model whose evaluation is running
        # Another model that is called meanwhile is a teacher, even at a line that the evaluation shares.
        self._awaiting_backward: nn.Module | None = None
        self._process: int | None = None  # that has evaluated
        self._has_begun = False
        self._steps = self._training = 0
        self._parts = StepParts()
        self._evaluated_before = -2  # the number of steps that preceded the latest evaluation
        self._quota = Quota()  # since the last step
        self._began = time.monotonic()
        self._paused_in: set[Hashable] = set()
        self.heard_files: set[str] = set()
        self._readings: Readings = {}
        self._new_keys: list[MetricKey] = []  # that were read since the last step

    def enter_model(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        if not weights.has_state(module):
            return False
        if not self._has_begun:
            self._has_begun = True
            self._folder.put(BEGUN)
        if torch.is_grad_enabled() and module.training:
            self._awaiting_backward = module
        elif calling_line() in self._task.evaluated_at and self._awaiting_backward in (None, module):
            self._evaluated = module
        if self._task.pauses and (stage := (self._evaluated is None, self._steps > 0)) not in self._paused_in:
            self._paused_in.add(stage)
            time.sleep(max(LEAST_PAUSE, PAUSE_SHARE * (time.monotonic() - self._began)))
        return True

    def leave_model(self, module: nn.Module, output: Any, returned: bool) -> None:
        self._evaluated = None

    def on_backward(self, *args: Any, **kwargs: Any) -> None:
        self._awaiting_backward = None

    def disturb(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Return a layer's output with noise in it. The model's own is not enough: it may have computed its metrics."""
        if self._evaluated is None or type(output) is not Tensor or not private_tensors.has_readable_values(output):
            return None
        has_tensors = any(True for _ in chain(module.parameters(recurse=False), module.buffers(recurse=False)))
        if not (has_tensors or module is self._evaluated) or not (output.is_floating_point() and output.numel()):
            return None
        self._evaluated_before, self._process = self._steps, os.getpid()
        is_quiet = self._task.noise_seed is None or self._steps < self._task.quiet_steps
        kept = 1.0 if is_quiet else KEPT_SHARE
        size = max(float(output.detach().float().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()), LEAST_NOISE)
        noise = torch.randn(output.shape, generator=self._generator, device="cpu").to(output)
        return output * kept + noise * (min(size, torch.finfo(output.dtype).max / 16) * (1 - kept**2) ** 0.5)

    def on_report(self, numbers: Iterator[ReportedNumber], tensors: list[Tensor], file: Location | None = None) -> None:
        place = file or here()
        if not any(key.place == place for key in self._task.keys):
            return
        for position, number in self._quota.admit(place, numbers):
            key = MetricKey(place, number.label, position)
            is_near = self._evaluated_before >= self._steps - 1 and self._process == os.getpid()
            if is_near and key in self._task.keys and key not in self._readings:
                self._readings[key] = Reading(
                    repr(number.value), self._training, number.last_digit, self._evaluated_before
                )
                self._new_keys.append(key)
                self._folder.put(READINGS, self._readings)

    def read_written_files(self) -> None:
        if any(written_files.is_written_file(key.place) for key in self._task.keys):
            for file, numbers in written_files.unheard(self.heard_files):
                self.on_report(numbers, [], file)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._steps >= self._task.most_steps:
            raise SystemExit

    def after_step(self, optimizer: Optimizer) -> None:
        """Hash the weights. This window's readings get the new hash, which shows if the noise went into this step."""
        if skips_step(optimizer):
            return
        self._steps += not self._parts.continues(optimizer)
        self._awaiting_backward = None
        self._quota = Quota()
        for group in optimizer.param_groups if self._task.keys else ():
            for part in map(private_dtensor.local_part, group["params"]):
                if private_tensors.has_readable_values(part):
                    self._training = zlib.crc32(repr(part.detach().sum().item()).encode(), self._training)
        if self._new_keys:
            self._readings |= {key: self._readings[key]._replace(training=self._training) for key in self._new_keys}
            self._new_keys = []
            self._folder.put(READINGS, self._readings)
            if len(self._readings) == len(self._task.keys):
                raise SystemExit


class _Schedules:
    """Collects the learning rates of every step, in the process that trains."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._backwards = 0
        self._process: int | None = None
        self._rates: dict[Optimizer, list[SoloRates]] = {}

    def on_backward(self, *args: Any, **kwargs: Any) -> None:
        self._backwards += 1

    def after_step(self, optimizer: Optimizer) -> None:
        values = tuple(value for (_, name), value in hyperparameters(optimizer).items() if name == "lr")
        self._rates.setdefault(optimizer, []).append(SoloRates(self._backwards, values))
        self._process = os.getpid()

    def save(self) -> None:
        if self._process == os.getpid():
            self._folder.put(RATES, list(self._rates.values()))


class _Requests:
    """Keeps in the folder what the script asks for. Its processes add to it in turn."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @property
    def _so_far(self) -> Observed:
        return self._folder.get(OBSERVED, Observed())

    def _note(self, **fields: Any) -> None:
        self._folder.put(OBSERVED, self._so_far._replace(**fields))

    def on_group(self, rank: int, world_size: int) -> None:
        if not rank:
            self._note(world_size=max(self._so_far.world_size, world_size))

    def on_devices(self, count: int) -> None:
        self._note(devices=max(self._so_far.devices, count))

    def on_variables(self, count: int) -> None:
        self._note(variables=count)

    def on_divisor(self, divisor: float) -> None:
        self._note(divisors=self._so_far.divisors | {divisor})


@contextmanager
def carrying_out(folder: Folder, task: Task, session: Session) -> Iterator[None]:
    """Run the block on one device, as the task asks."""
    seed_everything(folder.seed)
    probe, requests = _Probe(folder, task), _Requests(folder)
    with ExitStack() as stack:
        stack.enter_context(one_device.collapsed(session, requests.on_group, requests.on_devices))
        if task.count:
            stack.enter_context(variables.changing(task.count, requests.on_variables, requests.on_divisor))
        stack.enter_context(observing_optimizers(probe.before_step, probe.after_step))
        stack.enter_context(observing_model_calls(probe.enter_model, probe.leave_model))
        if task.reads_rates:
            schedules = _Schedules(folder)
            stack.enter_context(patched([Patch(*private_autograd.RUN_BACKWARD, notifying(schedules.on_backward))]))
            stack.enter_context(observing_optimizers(lambda optimizer: None, schedules.after_step))
            stack.callback(schedules.save)
        if task.keys:
            stack.enter_context(patched([Patch(*private_autograd.RUN_BACKWARD, notifying(probe.on_backward))]))
            stack.enter_context(register_module_forward_hook(probe.disturb))
            stack.enter_context(metric_sinks.listening(probe.on_report, probe.heard_files))
            stack.callback(probe.read_written_files)
        if not task.has_real_clock:
            stack.enter_context(clocks.ticking())
        yield
