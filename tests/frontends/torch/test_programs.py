from pathlib import Path

import pytest
import torch

from tests.frontends.torch import programs
from tests.frontends.torch.programs import CORRECT, RACY
from tests.frontends.torch.support import checked, clean, findings, lines, needs_cuda


@pytest.mark.parametrize("program", RACY)
def test_each_bug_is_found_at_its_own_lines(program):
    found = findings(program, fixed=False)
    assert {finding.kind for finding in found} == {RACY[program]}
    assert {Path(file) for finding in found for file, _ in finding.sites} == {Path(programs.__file__)}


@pytest.mark.parametrize("program", RACY)
def test_each_twin_is_clean_and_right(program):
    assert clean(program, fixed=True)


@pytest.mark.parametrize("program", CORRECT)
def test_correct_code_is_clean_and_equals_a_plain_run(program):
    assert clean(program, "cuda") == program("cpu")


def test_only_the_producer_that_was_not_awaited_races():
    [race] = findings(programs.reducer_waits_for_one_of_two_producers, fixed=False)
    assert lines(race) == ["bucket[N // 2 :].fill_(1)", "total.copy_(bucket)"]
    assert "bytes 2048:4096 of 'tensors[i]'" in race.message
    assert race.fix.startswith("put `reducer.wait_stream(b)` before 'copy_'")


def test_reuse_names_the_read_the_free_and_the_write():
    found = findings(programs.reused_before_the_slow_consumer_ends, fixed=False)
    assert lines(found[0]) == ["slow.copy_(produced)", "del produced", "following = fast * 2"]
    assert "`produced.record_stream(side)`" in found[0].fix


def test_fixes_are_in_torchs_words():
    [race] = findings(programs.missing_wait, fixed=False)
    assert "`side.wait_stream(torch.cuda.default_stream())`" in race.fix
    [race] = findings(programs.host_reads_a_pending_download, fixed=False)
    assert "`torch.cuda.default_stream().synchronize()`" in race.fix


def test_two_rounds_of_a_double_buffer_need_no_wait():
    assert clean(programs.double_buffer_overwritten, fixed=False, steps=2)


def test_a_wait_before_its_record_is_also_a_warning():
    report, _ = checked(programs.wait_before_record, fixed=False)
    assert [(warning.kind, lines(warning)) for warning in report.warnings] == [
        ("empty-wait", ["ready.wait()"])
    ]


def test_a_prefetcher_needs_record_stream():
    def program(marks):
        total = torch.zeros(8, device="cuda")
        for inputs, _ in programs.prefetched(programs.loader(pin_memory=True), marks):
            total += inputs.sum(0)

    assert {finding.kind for finding in findings(program, marks=False)} == {"use-after-free"}
    assert not findings(program, marks=True)


def test_the_trace_shows_what_a_wait_for_a_whole_stream_costs():
    def end_time(whole_stream):
        def program():
            consumer, consumed = torch.cuda.Stream(), []
            for step in range(4):
                if step >= 2:
                    torch.cuda.current_stream().wait_event(consumed[-1 if whole_stream else -2])
                torch.cuda._sleep(10_000)
                consumer.wait_stream(torch.cuda.current_stream())
                with consumer:
                    torch.cuda._sleep(10_000)
                consumed.append(consumer.record_event())

        spans = checked(program)[0].trace.spans
        assert {span.track for span in spans} == {"default", "consumer"}
        return max(span.end for span in spans)

    assert (end_time(whole_stream=False), end_time(whole_stream=True)) == (50, 70)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("program", RACY)
def test_on_cuda_each_bug_can_give_a_wrong_value_and_its_twin_cannot(program):
    # The first rounds load kernels and fill the allocator's cache, both of which may synchronise.
    assert all(program(fixed=True) for _ in range(10))
    assert not all(program(fixed=False) for _ in range(10))


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("program", CORRECT)
def test_on_cuda_correct_code_agrees_with_the_cpu(program):
    torch.testing.assert_close(program("cuda"), program("cpu"), rtol=1e-2, atol=1e-2)
