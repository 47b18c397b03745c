"""What the ranks' hosts tell each other, and ranks on several hosts. Run as a script, this file makes two hosts, as
network and UTS namespaces."""

import ctypes
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fusedtp._core import headers
from fusedtp._core.hosts import Hosts
from fusedtp.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from fusedtp.native import C
from fusedtp.tools.launch import die_with_parent

from support import DEVICE, ROOT, on_ranks, raises_everywhere
from support.linears import all_three, grid_over, group_with, two_layers_against_dense

CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000
HOSTS = [[0, 2], [1, 3]]
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@on_ranks(2, 4)
def test_hosts_exchange_objects_and_share_failures(group):
    """4 ranks form a mesh of two axes, so that values and errors must pass from one axis on to the next."""

    def fails(error, on):
        if rank == on:
            raise error
        return {}, []

    rank, last, undone = group.rank(), group.size() - 1, []
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (group.size() // 2, 2))
    hosts = Hosts(*reversed(mesh.get_all_groups()))
    assert (hosts.rank, hosts.size) == (rank, group.size())
    assert hosts.all_gather("test", "x" * rank) == ["x" * each for each in range(group.size())]
    assert hosts.broadcast("test", [rank]) == hosts.on_first("test", lambda: [rank]) == [0]
    assert hosts.on_all("test", lambda: rank, lambda: undone.append(True)) == rank and not undone
    for error, kind, text in [
        (ValueError("bad"), ValueError, "bad"),
        (PermissionError(13, "denied"), PermissionError, r"\[Errno 13\] denied"),
        (KeyError("column"), RuntimeError, "test: KeyError: 'column'"),
    ]:
        raises_everywhere(kind, rf"^{text} \(on rank 0\)$", lambda: hosts.on_first("test", lambda: fails(error, 0)))
        raises_everywhere(
            kind,
            rf"^{text} \(on rank {last}\)$",
            lambda: hosts.on_all("test", lambda: fails(error, last), lambda: undone.append(True)),
        )
    assert len(undone) == 3
    raises_everywhere(IndexError, "far", lambda: hosts.agree("test", lambda: fails(IndexError("far"), last)))
    raises_everywhere(TypeError, "can be pickled.*on rank 0", lambda: Hosts(group).broadcast("test", lambda: 0))
    raises_everywhere(ValueError, "disagree on the operation", lambda: Hosts(group).all_gather(f"step {rank}", 0))


@on_ranks(3, 4)
def test_two_levels_equal_dense(group):
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_MULTI_HOST=2) as fresh:
        for shape in [(1, 3), (3, 13, 5), (2, 1100, 64)]:
            for dim in range(len(shape)):
                all_three(fresh, shape, dim, out=shape[-1], pieces=(0, 3, None)[dim])


@on_ranks(3)
def test_a_host_with_more_ranks_rounds_its_part_of_a_sum(group):
    x = torch.full((6, 1), [256, 1, -256][group.rank()], dtype=torch.bfloat16, device=DEVICE)
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_MULTI_HOST=2) as fresh:
        result = matmul_reduce_scatter(x, torch.ones_like(x[:1]), group=fresh, pieces=0)
    assert result.eq([1, 1, 0][group.rank()]).all()  # 256 + 1 crosses the network as 256


@on_ranks(6)
def test_a_3d_grid_whose_lines_span_hosts(group):
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_MULTI_HOST=2) as fresh:
        for shape in ((1, 2, 3), (3, 1, 2)):  # a line of three ranks has two on one host
            choice = two_layers_against_dense(grid_over(fresh, "3d", shape=shape), (7, 5, 8), pieces=2)
            assert choice.form.name == "sliced" or shape[0] == 3


def sent_over_the_network():
    dist.barrier()
    fields = re.findall(r"wire:(.+)", Path("/proc/self/net/dev").read_text())[0].split()
    dist.barrier()
    return int(fields[8])


def one_rank(rank, rendezvous):
    die_with_parent()
    os.environ.update(GLOO_SOCKET_IFNAME="wire", FUSEDTP_TRANSPORT="auto", FUSEDTP_FORM="auto")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(rendezvous), rank=rank, world_size=4)
    group = dist.group.WORLD
    assert C.transport_facts(group.group_name, "cpu").hosts == HOSTS

    torch.manual_seed(0)
    x, weight = torch.randn(2, 2048, 128), torch.randn(128, 128)
    for pieces in (0, 3, None):
        all_three(group, (3, 13, 5), 1, pieces=pieces)
        options = {"group": group, "pieces": pieces, "even": True}
        # Each host lacks half of a gather, and owes the other one sum for half of a scatter.
        for share, call in (
            (0.5, lambda: all_gather_matmul(x[:, :512], weight, dim=1, **options)),
            (0.5, lambda: matmul_reduce_scatter(x, weight, dim=1, **options)),
            (1, lambda: matmul_all_reduce(x, weight, **options)),
        ):
            before = sent_over_the_network()
            call()
            assert 1 <= (sent_over_the_network() - before) / (share * x.nbytes) < 1.2

    os.environ["GLOO_SOCKET_IFNAME"], headers.CONNECT_TIMEOUT = "lo", timedelta(seconds=2)
    with pytest.raises(RuntimeError, match=r"could not connect on rank.*Set GLOO_SOCKET_IFNAME.*Here it is lo"):
        headers._private_gloo(group)
    dist.barrier()


def all_succeed(processes, meanwhile=lambda: None):
    for process in processes:
        process.start()
    meanwhile()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


def one_host(index, wired, rendezvous):
    die_with_parent()
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET | CLONE_NEWUTS) == 0
    socket.sethostname(f"host{index}")
    wired.wait()
    wired.wait()
    for command in (f"address add 192.0.2.{index + 1}/24 dev wire", "link set wire up", "link set lo up"):
        subprocess.run([IP, *command.split()], check=True)
    wired.wait()
    all_succeed([multiprocessing.Process(target=one_rank, args=(rank, rendezvous)) for rank in HOSTS[index]])


def two_hosts(folder):
    multiprocessing.set_start_method("fork")
    wired = multiprocessing.Barrier(3, timeout=60)
    hosts = [multiprocessing.Process(target=one_host, args=(index, wired, f"{folder}/store")) for index in (0, 1)]

    def lay_the_wire():
        wired.wait()
        command = f"link add wire netns {hosts[0].pid} type veth peer name wire netns {hosts[1].pid}"
        subprocess.run([IP, *command.split()], check=True)
        wired.wait()
        wired.wait()

    all_succeed(hosts, lay_the_wire)


@pytest.mark.cpu
def test_two_hosts_in_namespaces():
    unshare = ["unshare", "--net", "--map-root-user"]
    if not IP or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("this needs iproute2, and leave to make a network namespace")
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*unshare, sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        two_hosts(scratch)
