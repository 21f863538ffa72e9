"""Stream bugs in plain PyTorch, each with its corrected twin. They also run on a GPU, as they stand.

Each returns whether its values were right. `stall` lets a GPU show the bug, by holding one stream back.
"""

import contextlib

import torch

N = 1024
RACY = {}  # each program, and the kind of its finding
CORRECT = []


def racy(kind):
    def register(program):
        RACY[program] = kind
        return program

    return register


def correct(program):
    CORRECT.append(program)
    return program


def stall():
    torch.cuda._sleep(50_000_000)


def settled(*values, size=N):
    """Tensors that are ready for every stream."""
    tensors = [torch.full((size,), float(value), device="cuda") for value in values]
    torch.cuda.synchronize()
    return tensors


def holds(tensor, value):
    torch.cuda.synchronize()
    return bool((tensor == value).all())


@racy("race")
def missing_wait(fixed):
    x, y = settled(0, 0)
    side = torch.cuda.Stream()
    stall()
    x.fill_(1)
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y.copy_(x)
    return holds(y, 1)


@racy("use-after-free")
def freed_while_another_stream_reads(fixed):
    x, y = settled(1, 0)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        stall()
        y.copy_(x)
    if fixed:
        x.record_stream(side)
    del x
    reused = torch.full((N,), 2.0, device="cuda")
    return holds(y, 1) and holds(reused, 2)


@racy("use-after-free")
def reused_before_the_slow_consumer_ends(fixed):
    fast, slow = settled(0, 0)
    side = torch.cuda.Stream()
    produced = torch.ones(N, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    fast.copy_(produced)
    with torch.cuda.stream(side):
        stall()
        slow.copy_(produced)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    del produced
    following = fast * 2
    return holds(slow, 1) and holds(following, 2)


@racy("use-after-free")
def fresh_memory_written_on_a_side_stream(fixed):
    old, y = settled(1, 0)
    side = torch.cuda.Stream()
    stall()
    y.copy_(old)
    del old
    fresh = torch.empty(N, device="cuda")
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        fresh.fill_(2)
    return holds(y, 1)


@racy("race")
def reducer_waits_for_one_of_two_producers(fixed):
    bucket, total = settled(0, 0)
    a, b, reducer = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(a):
        bucket[: N // 2].fill_(1)
    with torch.cuda.stream(b):
        stall()
        bucket[N // 2 :].fill_(1)
    reducer.wait_stream(a)
    if fixed:
        reducer.wait_stream(b)
    with torch.cuda.stream(reducer):
        total.copy_(bucket)
    return holds(total, 1)


@racy("race")
def host_rewrites_a_pending_upload(fixed):
    (first,) = settled(0)
    staging = torch.ones(N).pin_memory()
    stall()
    first.copy_(staging, non_blocking=True)
    if fixed:
        torch.cuda.current_stream().record_event().synchronize()
    staging.fill_(2)
    return holds(first, 1)


@racy("race")
def host_rewrites_a_pending_upload_through_numpy(fixed):
    (first,) = settled(0)
    staging = torch.ones(N, pin_memory=True)
    array = staging.numpy()
    stall()
    first.copy_(staging, non_blocking=True)
    if fixed:
        torch.cuda.synchronize()
    array[:] = 2
    return holds(first, 1)


@racy("race")
def host_reads_a_pending_download(fixed):
    (x,) = settled(1)
    result = torch.zeros(N, pin_memory=True)
    stall()
    result.copy_(x, non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    return result.tolist() == [1] * N


@racy("race")
def double_buffer_overwritten(fixed, steps=3):
    buffers, results = settled(-1, -1), settled(*[-1] * steps)
    consumer, consumed = torch.cuda.Stream(), []
    for step in range(steps):
        if fixed and step >= 2:
            torch.cuda.current_stream().wait_event(consumed[step - 2])
        buffers[step % 2].fill_(step)
        consumer.wait_event(torch.cuda.current_stream().record_event())
        with torch.cuda.stream(consumer):
            stall()
            results[step].copy_(buffers[step % 2])
            consumed.append(consumer.record_event())
    return all(holds(result, step) for step, result in enumerate(results))


@racy("race")
def wait_before_record(fixed):
    x, y = settled(0, 0)
    side, ready = torch.cuda.Stream(), torch.cuda.Event()

    def produce():
        stall()
        x.fill_(1)
        ready.record()

    def consume():
        with torch.cuda.stream(side):
            ready.wait()
            y.copy_(x)

    for step in (produce, consume) if fixed else (consume, produce):
        step()
    return holds(y, 1)


@racy("race")
def page_read_while_it_is_loaded(fixed):
    """The twin reads other pages, and needs no wait."""
    pages = settled(0, size=8 * N)[0].view(8, N)
    loading = torch.tensor([2, 5], device="cuda")
    reading = torch.tensor([0, 7] if fixed else [0, 5], device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        stall()
        pages.index_fill_(0, loading, 1)
    seen = pages[reading]
    return holds(seen[1], 0 if fixed else 1)


@racy("race")
def gradient_used_outside_the_backward_stream(fixed):
    weight, used = settled(1, 0)
    weight.requires_grad_()
    weight.grad = settled(0)[0]
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        stall()
        (weight * 3).sum().backward()
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    used.copy_(weight.grad)
    return holds(used, 3)


@racy("race")
def first_gradient_made_on_another_stream(fixed):
    weight, seed = settled(1, 0)
    weight.requires_grad_()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        output = weight * 3
    stall()
    seed.fill_(1)
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        output.backward(seed)
    return holds(weight.grad, 3)


def train(model, optimizer, batches):
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, [parameter.tolist() for parameter in model.parameters()]


def classifier(device):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).to(device)


def loader(**options):
    examples = torch.utils.data.TensorDataset(torch.randn(24, 8), torch.randint(4, (24,)))
    return torch.utils.data.DataLoader(examples, batch_size=6, **options)


def prefetched(batches, marks=True):
    """Upload each batch on a side stream, while the one before it is in use."""
    side, waiting = torch.cuda.Stream(), None
    for batch in [*batches, None]:
        ready = waiting
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(side):
            waiting = batch and [tensor.cuda(non_blocking=True) for tensor in batch]
        if ready:
            for tensor in ready if marks else ():
                tensor.record_stream(torch.cuda.current_stream())
            yield ready


@correct
def training_step(device):
    model = classifier(device)
    batches = ([tensor.to(device) for tensor in batch] for batch in loader())
    return train(model, torch.optim.AdamW(model.parameters()), batches)


@correct
def prefetching_loader(device):
    model = classifier(device)
    batches = loader() if device == "cpu" else prefetched(loader(pin_memory=True))
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), batches)


@correct
def forward_on_a_side_stream_and_backward_on_the_default(device):
    """No wait is needed for the gradients: `backward` orders its caller after them."""
    torch.manual_seed(0)
    weight = torch.randn(8, 8).to(device).requires_grad_()
    if device == "cpu":
        loss = (weight @ weight).tanh().sum()
    else:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = (weight @ weight).tanh().sum()
    loss.backward()
    return weight.grad.tolist()


@correct
def input_made_on_one_stream_and_summed_on_another(device):
    """The wait and the `record_stream` that PyTorch's notes on CUDA streams prescribe."""
    data = torch.empty(N, device=device).fill_(2)
    if device == "cpu":
        return data.sum().item()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        total = data.sum()
    data.record_stream(side)
    del data
    torch.zeros(N, device=device)
    side.synchronize()
    return total.item()


@correct
def gradient_made_and_used_in_one_stream_context(device):
    with contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.ones(4, device=device, requires_grad=True)
        (weight * 3).backward(torch.full((4,), 2.0, device=device))
        return weight.grad.tolist()


@correct
def disjoint_slices_on_two_streams(device):
    matrix = torch.zeros(4, 4, device=device)
    if device == "cpu":
        matrix[:, :2], matrix[:, 2:] = 1, 2
        return matrix.tolist()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        matrix[:, 2:] = 2
    matrix[:, :2] = 1
    torch.cuda.current_stream().wait_stream(side)
    return matrix.tolist()
