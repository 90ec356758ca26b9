from hypothesis import given
from hypothesis import strategies as st

from sparkdl.data.batching import BatchPlan


@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any),
    batch_size=st.integers(1, 9),
    accumulate=st.integers(1, 3),
    joins=st.booleans(),
)
def test_each_epoch_has_each_position_once_and_no_empty_step(sizes, batch_size, accumulate, joins):
    plan = BatchPlan(sizes, batch_size, accumulate, joins)
    steps = range(2 * plan.steps_per_epoch, 3 * plan.steps_per_epoch)
    assert all(plan.rows_of_step(step) for step in steps)
    assert sum(map(plan.rows_of_step, steps)) == sum(sizes)
    for rank, size in enumerate(sizes):
        spans = [span for step in steps for span in plan.spans(rank, step)]
        assert [at for span in spans for at in span] == list(range(2 * size, 3 * size))
        assert all(len(span) == batch_size for span in spans[:-1])
        if joins and min(size, batch_size) > 1:
            assert len(spans[-1]) > 1
