import contextlib
import dataclasses
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aiodata
from aiodata import AiodataWarning, Dataset, Options

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _imports():
    global torch, to_torch
    import torch

    from aiodata.integrations.torch import to_torch


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=[None, "cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def converted(element, device=None):
    """The first outputs of a function are copied, in case it refills them."""
    (result,) = Dataset.range(20).map(lambda _: element).skip(19).apply(to_torch(device))
    return result


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def test_arrays_become_tensors_over_the_same_memory():
    array = np.arange(12.0).reshape(3, 4)
    result = converted({"z": Pair(array, array.T), "a": ([array[:, ::2]], np.float32(2))})
    assert list(result) == ["z", "a"]
    tensors = result["z"].left, result["z"].right, result["a"][0][0]
    assert {tensor.data_ptr() for tensor in tensors} == {array.ctypes.data}
    assert [t.tolist() for t in tensors] == [a.tolist() for a in (array, array.T, array[:, ::2])]
    assert result["a"][1].dtype == torch.float32 and result["a"][1].shape == ()


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdFD")
def test_every_number_type_keeps_its_kind_and_size(code):
    array = np.arange(3).astype(code)
    tensor = converted(array)
    assert tensor.numpy().dtype == array.dtype and tensor.tolist() == array.tolist()


def test_arrays_that_a_tensor_cannot_share_are_copied(device):
    records = np.array([(1, 2), (3, 4)], [("a", "i4"), ("b", "i1")])
    arrays = [
        np.frombuffer(b"\x01\x02", np.uint8),
        np.arange(3)[::-1],
        np.arange(3, dtype=">i4"),
        records["a"],
        np.broadcast_to(np.arange(2), (2, 2)),
        np.empty((0, 3)),
    ]
    for array, tensor in zip(arrays, converted(arrays, device), strict=True):
        assert tensor.tolist() == array.tolist() and tensor.shape == array.shape
        assert not np.shares_memory(tensor.cpu().numpy(), array)


def test_values_that_are_no_tensor_pass_unchanged(device):
    masked = np.ma.array([1, 2], mask=[0, 1])
    values = ("text", b"x", 3, None, np.array(["a"]), np.array(["2020"], "M8[D]"), masked)
    assert all(x is y for x, y in zip(converted(values, device), values, strict=True))


def test_batch_stacks_tensors():
    batches = list(Dataset.range(4).map(lambda n: np.full(2, n)).apply(to_torch()).batch(3))
    assert torch.equal(batches[0], torch.tensor([[0, 0], [1, 1], [2, 2]]))
    assert torch.equal(batches[1], torch.tensor([[3, 3]]))


def test_a_bad_device_is_refused_at_the_call():
    with pytest.raises(ValueError, match="device must name a torch device, got 'gpu'"):
        to_torch("gpu")
    with pytest.raises(TypeError, match=r"ds.apply\(to_torch\(\)\)"):
        Dataset.range(1).apply(to_torch)


def test_without_torch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import aiodata.integrations.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert b"pip install torch" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_resumes_at_every_position(device, prefetch):
    ds = Dataset.range(11).shuffle(4, seed=1).batch(2).apply(to_torch(device)).prefetch(prefetch)
    whole = flat(ds.open_sync(epoch=0))
    for count in range(7):
        with ds.open_sync(epoch=0) as it:
            before = [next(it) for _ in range(count)]
            state = it.checkpoint()
        after = list(ds.open_sync(resume=state))
        assert flat(before + after) == whole
        assert {batch.device.type for batch in before + after} == {device or "cpu"}


def test_a_checkpoint_resumes_on_other_workers_and_another_device(device):
    def make(workers, index, device):
        return Dataset.range(40).batch(2).apply(to_torch(device)).auto_shard(workers, index)

    seen, states = [], []
    for index in range(2):
        with make(2, index, device).open_sync() as it:
            seen += flat(next(it) for _ in range(3))
            states.append(it.checkpoint())
    assert not any(b"cuda" in state for state in states)
    for index in range(3):
        seen += flat(make(3, index, None).open_sync(resume=states))
        moved = list(make(3, index, "meta").open_sync(resume=states))
        assert moved and all(batch.is_meta for batch in moved)
    assert sorted(seen) == list(range(40))


def test_a_checkpoint_keeps_the_element_that_is_being_moved(monkeypatch):
    moving, released = threading.Event(), threading.Event()

    def slow_move(tensor, device):
        moving.set()
        released.wait(30)
        return tensor

    numbers = Dataset.range(6).batch(2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", slow_move)
        with numbers.apply(to_torch("meta")).open_sync() as it:
            assert moving.wait(30)
            state = it.checkpoint()
            released.set()
    assert flat(numbers.apply(to_torch()).open_sync(resume=state)) == list(range(6))


@pytest.mark.parametrize("shard_first", [True, False])
@pytest.mark.parametrize("optimized", [True, False])
def test_a_worker_moves_only_its_own_batches(monkeypatch, shard_first, optimized):
    moved = []
    monkeypatch.setattr(torch.Tensor, "to", lambda t, device: moved.append(t.tolist()) or t)
    options = Options()
    options.optimization.apply_default_optimizations = optimized
    ds = Dataset.range(12).map(lambda n: n + 0).batch(2).with_options(options)
    if shard_first:
        ds = ds.auto_shard(3, 1).apply(to_torch("meta"))
    else:
        ds = ds.apply(to_torch("meta")).prefetch(2).auto_shard(3, 1)
    assert flat(ds) == [2, 3, 8, 9]
    assert moved == [[2, 3], [8, 9]]


def test_a_shard_that_cannot_go_ahead_of_the_move_warns():
    ds = Dataset.range(8).batch(2).apply(to_torch("meta")).take(3).auto_shard(2, 0)
    with pytest.warns(AiodataWarning, match="every worker runs stage 'to_device'"):
        ds.explain()


def test_closing_ends_the_thread_that_moves():
    before = set(threading.enumerate())
    with Dataset.counter().batch(2).apply(to_torch("meta")).open_sync() as it:
        assert next(it).is_meta
    assert set(threading.enumerate()) <= before


def test_earlier_batches_come_before_an_error(device):
    ds = Dataset.range(9).map(lambda n: n // (n != 4)).batch(2).apply(to_torch(device))
    it = iter(ds)
    assert flat([next(it), next(it)]) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError):
        next(it)


async def test_batches_are_acknowledged_only_once_finished(device):
    acked = []
    ds = Dataset.from_generator(range, (8,), ack=acked.extend).batch(2).apply(to_torch(device))
    async with ds.open() as it:
        assert flat([await anext(it), await anext(it)]) == [0, 1, 2, 3]
    assert acked == [0, 1]


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_elements_are_grouped_by_the_value_of_a_key_that_is_an_array(library):
    scalar = torch.tensor if library == "torch" else np.array
    ds = Dataset.range(4).group_by_window(lambda x: scalar(x % 2), lambda _, ds: ds.batch(2), 2)
    assert [batch.tolist() for batch in ds] == [[0, 2], [1, 3]]


def test_sparse_tensors_pass_through_a_map():
    ds = Dataset.from_sequence([{"x": torch.eye(2).to_sparse()}] * 2).map(
        lambda row: {"x": row["x"]}
    )
    assert [row["x"].to_dense().tolist() for row in ds] == [[[1, 0], [0, 1]]] * 2


def test_cuda_gets_every_tensor_of_a_structure(cuda):
    tensors = [
        torch.arange(3).expand(2, 3),
        torch.arange(6.0).reshape(2, 3).T.bfloat16(),
        torch.arange(3).pin_memory(),
        torch.eye(2).to_sparse(),
        torch.arange(3, device=cuda),
    ]
    result = converted({"list": tensors, "pair": Pair(np.int64(7), "text")}, cuda)
    for tensor, moved in zip(tensors, result["list"], strict=True):
        assert moved.is_cuda and torch.equal(moved.to_dense().cpu(), tensor.to_dense().cpu())
    assert result["pair"].left.is_cuda and result["pair"].right == "text"


def numbered_blocks(count):
    return Dataset.range(count).map(aiodata.stateless(lambda n: np.full(1 << 20, n, np.int32)))


@pytest.mark.parametrize("own_stream", [False, True])
def test_cuda_batches_stay_intact_for_a_stream_that_is_far_behind(cuda, own_stream):
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        bounds = torch.zeros(100, 2, dtype=torch.int32, device=cuda)
        for n, batch in enumerate(numbered_blocks(50).apply(to_torch(cuda)).repeat(2)):
            torch.cuda._sleep(20_000_000)  # the batch is dropped long before it is read
            bounds[n] = torch.stack(batch.aminmax())
        assert not stream.query()
        assert bounds.tolist() == [[n % 50] * 2 for n in range(100)]


def test_cuda_batches_have_arrived_when_they_are_delivered(cuda):
    blocks = Dataset.range(1, 5).map(lambda n: torch.full((1 << 25,), n).pin_memory())
    with torch.cuda.stream(torch.cuda.Stream()):
        ends = [batch[-1].item() for batch in blocks.apply(to_torch(cuda))]
    assert ends == [1, 2, 3, 4]


def test_cuda_copies_do_not_wait_for_the_step(cuda):
    ds = numbered_blocks(8).apply(to_torch(cuda))
    list(ds)
    torch.cuda._sleep(6_000_000_000)
    batches = list(ds)
    assert not torch.cuda.current_stream().query()
    assert [batch[-1].item() for batch in batches] == list(range(8))


def test_cuda_memory_is_reused_from_pass_to_pass(cuda):
    ds = numbered_blocks(20).apply(to_torch(cuda))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(20):
        assert sum(batch[0].item() for batch in ds) == 190
    assert torch.cuda.memory_reserved() - before <= 16 * (4 << 20)


def blocks_from_processes(count):
    def block(n):
        return {"block": np.full(1 << 20, n, np.int32), "n": np.int64(n)}

    return Dataset.range(count).map(block, 2, executor="process", window=4)


def test_cuda_pins_the_workers_memory_and_every_batch_arrives_whole(cuda):
    pinned = []

    def look(batch):
        pinned.append(torch.from_numpy(batch["block"]).is_pinned())
        return batch

    ds = blocks_from_processes(200).map(look).prefetch(1).apply(to_torch(cuda))
    for _ in range(2):
        bounds = [torch.stack(batch["block"].aminmax()) for batch in ds]
        assert torch.stack(bounds).tolist() == [[n, n] for n in range(200)]
    assert any(pinned)


def test_cuda_gets_what_was_written_to_a_batch_that_outlived_its_worker(cuda):
    kept = []

    def keep_some(batch):
        if batch["n"] % 10 == 9:
            kept.append(batch["block"])
        return batch

    list(blocks_from_processes(100).map(keep_some).prefetch(1).apply(to_torch(cuda)))
    for block in kept:
        block[:] = -1
        assert not torch.from_numpy(block).is_pinned()
        assert (converted(block, cuda) == -1).all()


def test_cuda_gets_large_tensors_of_every_layout(cuda):
    for tensor in large_tensors():
        assert torch.equal(converted(tensor, cuda).cpu(), tensor)


def large_tensors():
    whole = torch.arange(6 << 20).reshape(1, 96, 256, 256)
    images = whole.float().contiguous(memory_format=torch.channels_last)
    complex_ = torch.complex(images, images)[0, :9]
    return [
        *(whole, whole[:, 1:, ::2], whole[0, :3].permute(2, 0, 1), whole[0, 0].expand(20, -1, -1)),
        *(images, images.bfloat16(), whole > 9, complex_.cdouble(), complex_.conj()),
    ]


class SimulatedCuda:
    """Stands in for `torch.cuda`. A transfer reads its source only when it is waited for."""

    def __init__(self):
        self.registered, self.transfers, self.sources = {}, [], []
        self.registrations, self.status = 0, 0
        self.allocated = set()

    def cudaHostRegister(self, address, size, flags):  # noqa: N802
        assert address not in self.registered
        self.registrations += 1
        if not self.status:
            self.registered[address] = size
        return self.status

    def cudaHostUnregister(self, address):  # noqa: N802
        assert not self.transfers
        del self.registered[address]

    def kind_of(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return "shared" if address in self.registered else address in self.allocated and "pinned"

    def start_transfer(self, tensor):
        self.sources.append((self.kind_of(tensor), tensor.data_ptr()))
        self.transfers.append((moved := torch.zeros_like(tensor), tensor))
        return moved

    def synchronize(self):
        while self.transfers:
            torch.Tensor.copy_(*self.transfers.pop())

    def pinning(self, make):
        def allocate(*args, pin_memory=False, **settings):
            tensor = make(*args, **settings)
            if pin_memory:
                self.allocated.add(tensor.data_ptr())
            return tensor

        return allocate


@pytest.fixture
def simulated(monkeypatch):
    from aiodata.integrations.torch import cuda

    gpu = SimulatedCuda()
    module = SimpleNamespace(
        cudart=lambda: gpu,
        device=lambda _: contextlib.nullcontext(),
        stream=lambda _: contextlib.nullcontext(),
        default_stream=lambda _: None,
        Event=lambda blocking: SimpleNamespace(record=id, synchronize=gpu.synchronize),
    )
    monkeypatch.setattr(cuda, "_cuda", module)
    monkeypatch.setattr(cuda, "_side_stream", lambda _: SimpleNamespace(device="cuda:0"))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: bool(gpu.kind_of(tensor)))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: gpu.start_transfer(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    for name in ("empty", "empty_like"):
        monkeypatch.setattr(torch, name, gpu.pinning(getattr(torch, name)))
    return gpu


@pytest.mark.parametrize("status", [0, 1], ids=["pinned", "refused"])
def test_a_workers_block_is_pinned_once_and_unpinned_at_the_end(simulated, status):
    simulated.status = status
    ds = blocks_from_processes(100).prefetch(1).apply(to_torch("cuda"))
    for n, batch in enumerate(ds):
        assert batch["block"].aminmax() == (n, n)
    kinds = [kind for kind, _ in simulated.sources]
    assert all(kinds) and 0 < simulated.registrations < 30 and not simulated.registered
    assert kinds.count("shared") == 0 if status else kinds.count("shared") > 60


def small_batches():
    rows = Dataset.range(4000).map(lambda n: {"a": n, "b": np.float32(n), "c": np.full((2, 3), -n)})
    return rows.batch(10)


def assert_small_batches_arrive(device):
    moved = list(small_batches().apply(to_torch(device)))
    for batch, tensors in zip(small_batches(), moved, strict=True):
        assert all(np.array_equal(tensors[name].tolist(), batch[name]) for name in batch)
    loss = (moved[-1]["b"] * moved[-1]["b"].new_ones(1, requires_grad=True)).sum()
    moved[-2]["b"].zero_()
    loss.backward()  # raises if autograd takes a neighbour's change for this one's


def test_small_tensors_share_their_transfers(simulated):
    assert_small_batches_arrive("cuda")
    assert len(simulated.sources) <= 2 * 400  # of 1,200 tensors


def test_cuda_gets_small_batches_several_at_a_time(cuda):
    assert_small_batches_arrive(cuda)


def test_large_tensors_of_every_layout_are_copied_to_pinned_memory(simulated):
    for tensor in large_tensors():
        assert torch.equal(converted(tensor, "cuda"), tensor)
    assert {kind for kind, _ in simulated.sources} == {"pinned"}


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_last_batch_is_stacked_in_pinned_memory_and_moved_from_there(simulated, library):
    full, stacked = sys.modules[library].full, []
    ds = Dataset.range(64).map(lambda n: full((100, 100), n)).batch(32).repeat(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aiodata.integrations.torch.cuda._copied", lambda *_: pytest.fail("copied"))
        stacked += [batch[:, 9, 9] for batch in ds.apply(to_torch("cuda"))]
    assert flat(stacked) == [*range(64)] * 2
    simulated.allocated.clear()
    assert not any(torch.as_tensor(batch).is_pinned() for batch in ds)
