"""What each kind of script is given."""

import json
import os
import socket
from pathlib import Path

import pytest

from sparkdl.engine.devices import HostDevices
from sparkdl.errors import ProgramFailed
from sparkdl.gang.addresses import Network
from sparkdl.launcher import environments, gpus, mpi
from tests.launcher.launching import SCRIPTS, launch, printed_by, write_script
from tests.support import refusal


def environment():
    return dict(os.environ)


def test_pytorch_gets_the_variables_of_torchrun():
    seen = launch(environment, distribution="PYTORCH", devices=2, maxRestarts=5)
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    places = ["".join(each[name] for name in names) for each in seen]
    assert places == ["000042", "110042", "201142", "311142"]
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_MAX_RESTARTS")
    ((address, port, run_id, restarts),) = {tuple(each[name] for name in names) for each in seen}
    assert (address, restarts) == ("127.0.0.1", "5")
    assert port.isdecimal()
    assert run_id


@pytest.mark.parametrize(("name", "script"), [("PyTorch", "ddp.py"), ("mpi", "with_mpi4py.py")])
def test_an_unchanged_script_learns_from_both_ranks(capsys, name, script):
    assert launch(SCRIPTS / script, distribution=name) == [None, None]
    shown = capsys.readouterr().out
    assert "[rank 0] slope 3.00" in shown
    assert "[rank 1] slope 3.00" in shown


@pytest.mark.gpu
def test_ranks_find_the_gpu_and_sum_through_nccl():
    def total():
        import torch
        import torch.distributed as dist

        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        value = torch.tensor(dist.get_rank() + 1, device="cuda")
        dist.all_reduce(value)
        result = value.item()
        dist.destroy_process_group()
        return result

    assert launch(total) == [3, 3]


def test_a_reserved_port_is_free_for_a_server_but_not_for_another_launch():
    with Network().reserve("127.0.0.1") as holder:
        port = holder.getsockname()[1]
        assert "is free on" in refusal(Network(ports=(port, port)).reserve, "127.0.0.1")
        with socket.create_server(("", port)), socket.create_connection(("127.0.0.1", port)):
            pass


def test_mpi_has_one_world_in_which_each_slot_is_a_node():
    def places(word):
        from mpi4py import MPI

        import sparkdl

        world = MPI.COMM_WORLD
        node = world.Split_type(MPI.COMM_TYPE_SHARED)
        return sparkdl.context().rank, world.rank, node.rank, node.size, world.allgather(word)

    before = set(Path("/tmp").glob("hydra_*"))
    seen = launch(places, [":"], distribution="Mpi", devices=2)
    assert seen == [(rank, rank, rank % 2, 2, [":"] * 4) for rank in range(4)]
    assert set(Path("/tmp").glob("hydra_*")) <= before


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [("sys.exit(3)", 3, "status 3"), ("1 / 0", 1, "ZeroDivisionError"), ("world.Abort(7)", 7, "7")],
)
def test_an_mpi_rank_that_fails_while_its_peer_waits_ends_the_launch(failure, status, words):
    script = write_script(f"""
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        if world.rank == 1:
            {failure}
        world.recv(source=1)
    """)
    with pytest.raises(ProgramFailed, match=f"(?s)rank 1 on .*{words}") as caught:
        launch(script, distribution="mpi")
    assert caught.value.exitStatus == status


def test_a_killed_mpi_rank_restarts_the_world(capsys):
    script = write_script("""
        from mpi4py import MPI
        if context.rank == 1 and not context.restarts:
            os.kill(os.getpid(), signal.SIGKILL)
        print(MPI.COMM_WORLD.allreduce(context.restarts))
    """)
    launch(script, distribution="mpi")
    assert printed_by("rank 0", capsys.readouterr().out) == ["2"]


def test_a_missing_mpich_is_named():
    message = refusal(mpi._find_program, "mpiexec.hydra", {"PATH": "/nowhere"})
    assert "needs MPICH" in message
    assert '".[mpi]"' in message


def test_tensorflows_servers_listen_where_tf_config_says_and_end_with_the_workers(
    capsys, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    script = write_script("""
        import socket
        config = json.loads(os.environ["TF_CONFIG"])
        print(json.dumps([config, context.rank, os.environ["CUDA_VISIBLE_DEVICES"]]))
        def address(text):
            host, port = text.split(":")
            return host, int(port)
        task = config["task"]
        server = socket.create_server(address(config["cluster"][task["type"]][task["index"]]))
        while task["type"] == "ps":
            server.accept()
        for each in config["cluster"]["ps"]:
            while socket.socket().connect_ex(address(each)):
                time.sleep(0.01)
    """)
    assert len(launch(script, distribution="tensorflow", devices=2, parameterServers=3)) == 4
    shown = capsys.readouterr().out
    workers = [json.loads(*printed_by(f"rank {rank}", shown)) for rank in range(4)]
    servers = [json.loads(*printed_by(f"ps {index}", shown)) for index in range(3)]
    cluster = workers[0][0]["cluster"]
    assert len({*cluster["worker"], *cluster["ps"]}) == 7
    assert workers == [
        [{"cluster": cluster, "task": {"type": "worker", "index": rank}}, rank, str(4 + rank)]
        for rank in range(4)
    ]
    assert servers == [
        [{"cluster": cluster, "task": {"type": "ps", "index": index}}, None, ""]
        for index in range(3)
    ]


def test_a_server_that_fails_ends_the_workers():
    script = write_script("sys.exit(4) if context.rank is None else time.sleep(600)")
    message = refusal(launch, script, distribution="tensorflow", parameterServers=1)
    assert "ps 0 on" in message
    assert "status 4" in message


def test_tf_config_has_no_empty_job_and_brackets_ipv6():
    workers = [environments.host_and_port("::1", 80)]
    (text,) = environments.tensorflow_environment(workers, [], "worker", 0).values()
    assert json.loads(text)["cluster"] == {"worker": ["[::1]:80"]}


@pytest.mark.parametrize(
    ("seen", "devices", "shares", "warns"),
    [
        (["a:01", "a:23", "b:01"], 2, ["01", "23", "01"], False),
        (["a:0123", "a:0123", "b:0123"], 2, ["01", "23", "0123"], False),
        (["a:01", "a:01"], 2, ["01", "01"], True),
        (["a:", "a:"], 1, ["", ""], False),
    ],
)
def test_nodes_keep_their_granted_gpus_and_divide_those_of_their_host(
    capsys, seen, devices, shares, warns
):
    nodes = [HostDevices(each[0], list(each[2:])) for each in seen]
    assert ["".join(each) for each in gpus.share_gpus(nodes, devices)] == shares
    assert ("4 ranks on a have 2 GPUs" in capsys.readouterr().err) == warns


def test_without_a_grant_the_gpus_are_those_that_nvidia_smi_lists(monkeypatch, tmp_path):
    Path("nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in launch(environment)] == ["0", "1"]


@pytest.mark.parametrize("given", [{}, {"distribution": "pytorch"}])
def test_a_script_for_mpi_under_the_default_distribution_is_warned_of(capsys, given):
    script = write_script("if False:\n    from mpi4py import MPI")
    launch(script, **given)
    assert ("seems to need the distribution Mpi" in capsys.readouterr().err) == (not given)


@pytest.mark.parametrize(("ending", "warns"), [("os._exit(0)", True), ("sys.exit()", False)])
def test_an_mpi_rank_that_does_not_finalize_is_named(ending, warns, capsys):
    launch(write_script(f"from mpi4py import MPI; {ending}"), distribution="mpi", clusterSize=1)
    shown = capsys.readouterr().err
    assert ("rank 0 has exited with status 0 without finalizing MPI" in shown) == warns
