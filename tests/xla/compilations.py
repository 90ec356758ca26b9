"""Counts what XLA compiles in this process."""

import pytest

#: Importing torch-xla changes torch for the whole process, so the quick tests leave it out.
needs_xla = [pytest.mark.xla, pytest.mark.slow]


def compilations():
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile") or 0


def operations_on_the_host():
    """Those that XLA has lacked so far, and for which torch-xla has gone through the CPU."""
    from torch_xla.debug import metrics

    names = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return {name: metrics.counter_value(name) for name in names}
