"""A tensor arrives as it was, in no more bytes than it needs, and the sender's is left alone."""

import pytest

from asyncdag._wire.payloads import size_of
from asyncdag._wire.values import capture, restore

torch = pytest.importorskip("torch")

LAYOUTS = {
    "channels_last": lambda t: t.reshape(2, 4, 2, -1).contiguous(memory_format=torch.channels_last),
    "permuted": lambda t: t.reshape(2, 4, -1).permute(2, 0, 1),
    "expanded": lambda t: t.expand(1000, -1),
    "windows": lambda t: t.unfold(0, 8, 1),
    "offset": lambda t: t[8:],
    "conjugate": lambda t: torch.complex(t, t).conj().expand(3, -1),
    "scalar": lambda t: t[3],
}


@pytest.mark.parametrize("size", [64, 2**15])
@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
async def test_a_tensor_keeps_its_strides(worker, make, size):
    tensor = make(torch.arange(size, dtype=torch.float32))
    result = await worker.echo(tensor)
    assert result.stride() == tensor.stride()
    assert torch.equal(result, tensor)
    assert size_of(capture(tensor)) < tensor.untyped_storage().nbytes() + 1000


def test_a_slice_travels_without_its_parent_and_keeps_its_order():
    images = torch.rand(4, 3, 200, 200).contiguous(memory_format=torch.channels_last)
    labelled = images[0, 0, 0, :4]
    labelled.label = "edge"
    for part in (images[:, :, :2, :2], images[0, 0, :, 0].expand(1000, -1), labelled):
        assert size_of(capture(part)) < 2000
        assert torch.equal(restore(capture(part)), part)
    assert restore(capture(images[:, :, :2, :2])).is_contiguous(memory_format=torch.channels_last)
    assert restore(capture(labelled)).label == "edge"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (2, 3)], ids=str)
async def test_a_small_or_empty_tensor_arrives_resizable(worker, dtype, shape):
    result = await worker.echo(torch.zeros(shape, dtype=dtype))
    assert (result.dtype, result.shape) == (dtype, shape)
    assert result.resize_(100).shape == (100,)


@pytest.mark.parametrize("size", [4, 2**15])
async def test_the_senders_tensor_can_still_be_resized(worker, size):
    tensor = torch.ones(size)
    await worker.echo(tensor)
    assert tensor.resize_(2 * size)[:size].sum() == size


@pytest.mark.parametrize("size", [8, 2**15])
def test_a_gradient_that_has_no_memory_arrives_as_zeros(size):
    x = torch.ones(size, requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.sgn(x).sum(), x)
    assert torch.equal(restore(capture(gradient)), torch.zeros(size))


def test_a_view_of_freed_storage_is_an_error():
    flat = torch.ones(2**20)
    view = flat[2**19 :][:16]
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        capture(view)


@pytest.mark.parametrize("count", [16, 17, 200])
async def test_many_small_tensors_arrive_each_with_memory_of_its_own(worker, count):
    tensors = [torch.arange(1024 + number % 3, dtype=torch.float32) + number for number in range(count)]
    tensors += [torch.ones(2**15), torch.arange(6).reshape(2, 3).T, torch.ones(0), tensors[-1]]
    for result in (await worker.echo(tensors), restore(capture(tensors))):
        assert all(torch.equal(got, sent) for got, sent in zip(result, tensors, strict=True))
        assert result[-1] is result[-5] and result[-3].stride() == (1, 3)
        assert result[-1].untyped_storage().nbytes() == result[-1].nbytes
        assert result[-1].resize_(2000).shape == (2000,)


def test_small_tensors_that_add_up_travel_in_one_buffer_beside_the_pickle():
    payload = capture([torch.ones(1024) for _ in range(200)])
    assert [len(buffer) for buffer in payload.buffers] == [(200 - 16) * 4096]
