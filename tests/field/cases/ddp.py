"""torch's DistributedDataParallel, where it uses streams of its own."""

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.field import SLEEP, Edit, case
from tests.field import training as job

RELEASE = "torch==2.13.0"
POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"
KEEP_THE_COPY = "input_tensor_cp.record_stream(torch.cuda.current_stream())"


@case(
    RELEASE,
    ranks=(2,),
    finds=("use-after-free", "powerSGD_hook"),
    fix=Edit(POWER_SGD, "if not state.warm_start:", f"if {KEEP_THE_COPY} or not state.warm_start:", 2),
    stall=Edit(POWER_SGD, "# Memorize the local errors.", SLEEP, 2),
)
def power_sgd():
    """At full rank nothing is lost, so the errors that the ranks feed back add up to zero."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    job.join_ranks()
    model = DistributedDataParallel(job.new_model().cuda(), bucket_cap_mb=0.001)
    state = PowerSGDState(None, job.WIDTH, start_powerSGD_iter=2, min_compression_rate=0)
    model.register_comm_hook(state, powerSGD_hook)
    job.train(model, job.sgd(model.parameters()), [batch for (batch,) in job.own_batches()])
    errors = list(state.error_dict.values())
    assert len(errors) > 1
    for error in errors:
        torch.distributed.all_reduce(error)
    job.assert_equal(errors, map(torch.zeros_like, errors), 1e-3)


@case(
    RELEASE,
    ranks=(2,),
    finds=("race", "distributed.py"),
    fix=Edit(
        "torch.nn.parallel.distributed",
        "# Clear out previous iteration submodule to event. This is because we",
        "self._mp_stream.wait_stream(torch.cuda.current_stream())",
    ),
    stall=Edit(__name__, "# The optimiser's " + "turn.", SLEEP),
)
def mixed_precision():
    from torch.nn.parallel.distributed import _MixedPrecision

    job.join_ranks()
    policy = _MixedPrecision(*[torch.bfloat16] * 3)
    model = DistributedDataParallel(
        job.new_model().cuda(), mixed_precision=policy, gradient_as_bucket_view=True
    )
    for (batch,) in job.own_batches():  # the second forward pass rebuilds the buckets, which synchronises
        job.loss_of(model(batch)).backward()

    def step_and_forward():
        # The optimiser's turn.
        torch._foreach_zero_([weight.data for weight in model.parameters()])
        return model(batch)

    assert not step_and_forward().any(), "the forward pass used the old weights"
