import torch

from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.replay.op_call import Side
from dpaudit.ops.rules import operations


def outcome(function):
    try:
        return function()
    except Exception as error:
        return error


def checked(function, **options):
    """The findings, and the result or exception."""
    with OpChecks(**options) as checks:
        result = outcome(function)
    return operations.findings(checks.faults), result


def verdicts(findings):
    return [(finding.rule, finding.severity) for finding in findings]


def text_of(finding):
    return " | ".join([finding.message, *finding.notes, finding.help])


def cpu_as_gpu(**kernels):
    """A second device that is the CPU, except for the kernels given: name=function(real kernel, *args, **kwargs)."""

    def launch(op, args, kwargs):
        kernel = kernels.get(op.overloadpacket.__name__)
        return kernel(op, *args, **kwargs) if kernel else op(*args, **kwargs)

    return Side(torch.device("cpu"), launch)


def argmax_that_ignores_strides(argmax, tensor, *args, **kwargs):
    result = argmax(tensor, *args, **kwargs)
    return result if tensor.is_contiguous() else (result + 1) % tensor.shape[-1]


def scatter_that_drops_the_last_column(scatter, tensor, dim, index, source):
    return scatter(tensor, dim, index[:, :-1], source)
