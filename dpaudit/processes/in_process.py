"""Opens the virtual GPUs and the checks that a plan asks for, in one process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from dpaudit.core.imports import patched_on_import
from dpaudit.core.session import Session
from dpaudit.distributed.job import watch_ranks
from dpaudit.dp.live.watching import watch_data_parallel
from dpaudit.ops.op_checks import checking_ops
from dpaudit.processes import pacing
from dpaudit.processes.plan import Plan
from dpaudit.virtual import deepspeed_ops
from dpaudit.virtual.machine import active
from dpaudit.virtual.nccl import nccl_on_gloo
from dpaudit.virtual.script_gpus import ScriptGpus

__tracebackhide__ = True


@contextmanager
def auditing(session: Session, plan: Plan) -> Iterator[None]:
    """Audit what this process does inside the block, and record the findings in the session."""
    with ExitStack() as stack:
        if plan.gpus is not None:
            stack.enter_context(ScriptGpus(plan.gpus, session, plan.visible))
        if dist.is_available() and (machine := active()):
            stack.enter_context(nccl_on_gloo(machine))
        if plan.is_rehearsal or plan.gpus:
            stack.enter_context(patched_on_import(deepspeed_ops.rows(session)))
        if plan.audits:
            stack.enter_context(
                watch_data_parallel(
                    session,
                    check_ops=plan.check_ops,
                    log=plan.log,
                    is_cut_short=bool(plan.steps),
                    is_new_branch=lambda: pacing.is_condition_due,
                )
            )
            if dist.is_available():
                stack.enter_context(watch_ranks(session))
            if plan.check_ops:
                stack.enter_context(checking_ops(session))
        yield
