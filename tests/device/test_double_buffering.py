import numpy as np

from examples.double_buffering import main, process


async def test_the_example_prints_the_times_of_a_full_pipeline(capsys):
    await main()
    copy, compute, batches = 10, 12, 16
    serial, overlapped = batches * (2 * copy + compute), 2 * copy + batches * compute
    printed = capsys.readouterr().out
    for figure in f" {serial} ", f" {overlapped} ", f"{serial / overlapped:.2f}x":
        assert figure in printed


async def test_the_example_is_right_under_any_seed():
    batches = np.arange(24, dtype="float32").reshape(8, 3)
    for seed in range(40):
        results, _ = await process(batches, overlap=True, seed=seed)
        np.testing.assert_array_equal(results, batches**2)
