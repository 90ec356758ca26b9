"""A model that is large enough for Spark to send it as a file."""

import torch

from tests.engine.tasks import Large
from tests.ml.test_large_models import round_trip


class Larger(Large):
    def model(self):
        model = super().model()
        model[3].register_buffer("ballast", torch.zeros(30_000_000))
        return model


def sources_of(session, kind):
    return round_trip(session, f"model-{kind.__name__}", kind)
