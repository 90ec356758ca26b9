"""Refuses a solver that cannot work, and points out settings that have no effect."""

import math

from sparkdl.errors import SparkdlError, located
from sparkdl.logs import warn_once
from sparkdl.models.caffe.formats import caffe_pb2 as pb
from sparkdl.models.caffe.training.rules import create_rule, odd_settings
from sparkdl.models.caffe.training.schedules import Schedule

_LEAST = {"average_loss": 1, "iter_size": 1, "warmup_iter": 0}
#: Fields that only some values of `lr_policy` or `type` read.
_READ_BY = {
    "gamma": ("lr_policy", "step exp inv multistep sigmoid"),
    "power": ("lr_policy", "inv poly"),
    "stepsize": ("lr_policy", "step sigmoid"),
    "stepvalue": ("lr_policy", "multistep"),
    "momentum2": ("type", "Adam AdamW"),
    "rms_decay": ("type", "RMSProp"),
    "delta": ("type", "AdaGrad RMSProp AdaDelta Adam AdamW"),
}


def check_solver(solver: pb.SolverParameter, name: str) -> None:
    """Negative counts in `solver` are replaced with those that act as they do in Caffe."""
    warnings = _replace_negative_counts(solver)
    with located(name):
        _check_values(solver)
    warnings += _fields_without_effect(solver)
    warnings += _odd_rates(solver)
    warnings += odd_settings(solver)
    for warning in warnings:
        warn_once(f"{name}: {warning}")


def _replace_negative_counts(solver: pb.SolverParameter) -> list[str]:
    """Returns a warning for each one."""
    replacements = {
        "display": -solver.display,
        "snapshot": -solver.snapshot,
        "max_iter": 0,
    }
    if not solver.test_iter:
        replacements["test_interval"] = 0
    warnings = []
    for name, replacement in replacements.items():
        if (value := getattr(solver, name)) < 0:
            warnings.append(f"{name} is {value}, which acts as {replacement}, here as in Caffe.")
            setattr(solver, name, replacement)
    for index, value in enumerate(solver.test_iter):
        if value < 0:
            warnings.append(f"test_iter is {value}, which acts as 0, here as in Caffe.")
            solver.test_iter[index] = 0
    return warnings


def _check_values(solver: pb.SolverParameter) -> None:
    for field, value in solver.ListFields():
        if isinstance(value, float) and math.isnan(value) and _is_read(solver, field.name):
            raise SparkdlError(f"{field.name} is not a number.")
    for name, least in _LEAST.items():
        if getattr(solver, name) < least:
            raise SparkdlError(f"{name} is {getattr(solver, name):g}. Make it {least} or more.")
    if solver.test_interval < 0:
        raise SparkdlError(f"test_interval is {solver.test_interval}. Make it 0 or more.")
    if solver.regularization_type not in ("L1", "L2") and solver.weight_decay:
        raise SparkdlError(f'regularization_type is "{solver.regularization_type}", not L1 or L2.')
    Schedule(solver)
    create_rule(solver)


def _is_read(solver: pb.SolverParameter, name: str) -> bool:
    if name == "clip_gradients":
        return solver.clip_gradients >= 0
    if name not in _READ_BY:
        return True
    chooser, readers = _READ_BY[name]
    return getattr(solver, chooser) in readers.split()


def _fields_without_effect(solver: pb.SolverParameter) -> list[str]:
    warnings = []
    for field, _ in solver.ListFields():
        if field.name in _READ_BY and not _is_read(solver, field.name):
            chooser = _READ_BY[field.name][0]
            warnings.append(
                f'{field.name} has no effect under {chooser} "{getattr(solver, chooser)}", here '
                "as in Caffe."
            )
    if math.isnan(solver.clip_gradients):
        warnings.append("clip_gradients is not a number, so nothing is clipped, here as in Caffe.")
    if solver.regularization_type not in ("L1", "L2"):
        warnings.append("regularization_type has no effect without weight_decay, here as in Caffe.")
    if solver.test_interval and not solver.test_iter:
        warnings.append("test_interval has no effect without test_iter.")
    return warnings


def _odd_rates(solver: pb.SolverParameter) -> list[str]:
    """Caffe runs with these learning rates, but they are most likely mistakes."""
    policy = solver.lr_policy
    warnings = []
    if not solver.HasField("base_lr"):
        warnings.append("it sets no base_lr, so the rate is 0 and nothing is learned. Set one.")
    if solver.base_lr < 0:
        warnings.append("base_lr is negative, so training raises the loss. Make it positive.")
    multiplies = policy in ("step", "exp") or (policy == "multistep" and solver.stepvalue)
    if multiplies and solver.gamma <= 0:
        warnings.append(
            f'gamma is {solver.gamma:g}, so lr_policy "{policy}" takes the rate to 0 or below at '
            "its first drop. Set a gamma above 0."
        )
    if policy == "inv" and solver.gamma < 0:
        warnings.append('gamma is negative, so lr_policy "inv" raises the rate. Make it positive.')
    if policy == "step" and solver.stepsize < 0:
        warnings.append("stepsize is negative, so the rate is divided by gamma. Make it positive.")
    return warnings
