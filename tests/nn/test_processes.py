"""Layers in forked and spawned processes and in several threads."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nn.workers import Encoded, train_one_rank
from support import assert_close, loss_of, normal, outcome, twins

# Enough work for the kernels to use two threads.
SIZE, STEPS, ROWS = 32, 40, 16


@pytest.fixture
def two_threads(set_threads):
    set_threads(2)


@pytest.fixture(autouse=True)
def importable_in_children(monkeypatch, request):
    """A spawned process unpickles `workers` by its name."""
    monkeypatch.syspath_prepend(request.path.parents[1])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_data_loader_workers(method):
    (ours, theirs), batches = twins("GRU", SIZE, SIZE), normal(3, STEPS, ROWS, SIZE).detach()
    # The parent's threads are running by the time that it forks.
    ours(batches[0])
    loader = torch.utils.data.DataLoader(
        Encoded(ours, batches), None, num_workers=1, multiprocessing_context=method, timeout=600
    )
    assert_close(list(loader), [theirs(batch)[0] for batch in batches])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("name", ["LSTM", "Recurrent", "GRUCell"])
def test_threads_share_a_layer(name):
    ours, theirs = twins(name, SIZE, SIZE)
    steps = () if name.endswith("Cell") else (STEPS,)
    inputs = [normal(*steps, ROWS + index % 3, SIZE) for index in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda x: outcome(ours, x), inputs))
    finally:
        sys.setswitchinterval(interval)
    assert_close(found, [outcome(theirs, x) for x in inputs])


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="torch was built without gloo")
def test_distributed_data_parallel_averages_the_gradients(tmp_path, monkeypatch):
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    ours, theirs = zip(*(twins(name, bidirectional=True) for name in ("GRU", "Recurrent")), strict=True)
    # Updates, ranks, and a batch for each.
    batches = normal(2, 2, 7, 4, ours[0].input_size).detach()
    torch.multiprocessing.spawn(train_one_rank, (ours, batches, tmp_path), nprocs=2)
    for layer in theirs:
        optimiser = torch.optim.SGD(layer.parameters(), 0.1)
        for both in batches:
            optimiser.zero_grad()
            (sum(loss_of(layer(batch)) for batch in both) / 2).backward()
            optimiser.step()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"rank{rank}.pt"), [layer.state_dict() for layer in theirs])
