"""Chooses the strategy that the settings ask for."""

from sparkdl.engine.step import TrainStep
from sparkdl.engine.strategies.base import Strategy
from sparkdl.engine.strategies.local_steps import LocalSteps
from sparkdl.engine.strategies.parameter_server import ParameterServer
from sparkdl.engine.strategies.sync import Sync


def create_strategy(step: TrainStep, sync: Sync) -> Strategy:
    if sync.update_type != "BSP":
        return ParameterServer(step, sync)
    if sync.steps_locally:
        return LocalSteps(step, sync)
    return step.synchronous_strategy(sync)
