import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sparkdl import Config
from sparkdl.data.order import Blocks, Order, partitions
from sparkdl.models.caffe.config_files import files_of
from sparkdl.models.caffe.inputs.lmdb import LmdbDataset, index_database
from sparkdl.models.caffe.job_inputs import Inputs
from tests.support import data_layer, write_lmdb, write_project

blocks = st.builds(Blocks, st.integers(1, 300), st.integers(1, 20), st.integers(1, 8))
seeds = st.none() | st.integers(0, 2**63)


@given(blocks, seeds, st.integers(0, 5))
def test_each_epoch_has_each_record_once(blocks, seed, epoch):
    order = Order(blocks, seed).indices(epoch * blocks.count, blocks.count)
    assert sorted(order) == list(range(blocks.count))


@given(blocks, seeds, st.lists(st.tuples(st.integers(0, 700), st.integers(1, 200)), max_size=5))
def test_a_position_gives_one_record_however_it_is_reached(blocks, seed, reads):
    whole, order = Order(blocks, seed).indices(0, 900), Order(blocks, seed)
    for position, count in reads:
        assert (
            order.indices(position, count).tolist() == whole[position : position + count].tolist()
        )


def test_epochs_and_seeds_differ():
    blocks = Blocks.sized_for(1000, 800)
    spec = [Order(blocks, seed).indices(at, 1000) for seed, at in ((1, 0), (1, 1000), (2, 0))]
    assert np.abs(np.corrcoef([np.arange(1000), *spec]) - np.eye(4)).max() < 0.15


def test_the_order_is_fixed_so_that_saved_runs_resume():
    assert Order(Blocks(10, 2, 3), 5).indices(0, 12).tolist() == [
        1,
        8,
        0,
        9,
        7,
        6,
        2,
        5,
        4,
        3,
        5,
        0,
    ]


def test_a_huge_database_is_read_in_long_runs_and_still_mixes():
    blocks = Blocks.sized_for(1_280_000, 196_000)
    window = blocks.records_per_block * blocks.blocks_per_window
    assert blocks.records_per_block * 196_000 > 1 << 20
    assert window * 196_000 < 2 << 30
    sorted_classes = Order(blocks, 1).indices(0, 256) // 1280
    assert len(set(sorted_classes)) > 100


def test_a_shuffled_epoch_reads_each_block_once(monkeypatch):
    write_lmdb("db", 2000, (1, 1, 1))
    dataset = index_database("db")
    blocks = Blocks(2000, dataset.blocks.records_per_block, 4)
    loads, load = [], LmdbDataset._load
    monkeypatch.setattr(
        LmdbDataset, "_load", lambda *args: loads.append(args[-1][0]) or load(*args)
    )
    order = Order(blocks, 3).indices(0, 2000).tolist()
    records = dataset.with_blocks(blocks).open(shuffled=True)(order)
    assert [int(records.id_of(at)) for at in range(2000)] == order
    assert sorted(loads) == list(range(0, 2000, blocks.records_per_block))


@given(st.integers(1, 500), st.integers(1, 12), st.integers(1, 70))
def test_partitions_cover_the_records_once(count, parts, batch):
    ranges = partitions(count, parts, batch)
    assert len(ranges) == parts
    assert [position for each in ranges for position in each] == list(range(count))
    assert all(each.start % batch == 0 for each in ranges if each)


def test_databases_of_one_length_shuffle_alike():
    write_lmdb("images", 40, (3, 200, 200))
    write_lmdb("labels", 40, (1, 1, 1))
    write_project(
        data_layer("images") + data_layer("labels").replace('top: "', 'top: "other_'), "", 0
    )
    conf = Config(protoFile="solver.prototxt")
    images, labels = Inputs(conf).open(files_of(conf).train_net(), True).inputs
    assert images.dataset.blocks == labels.dataset.blocks != index_database("labels").blocks
