import copy
import io
import json
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import asyncgert as ag
from asyncgert.frontends.torch import shapes_only
from tests.frontends.torch import ranked
from tests.frontends.torch.programs import CORRECT, RACY

BIG = 1 << 18  # floats
GIB = 1 << 28

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")


def peak_bytes():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10


def run(fn, **options):
    results = []
    report = ag.check_torch(lambda: results.append(fn()), shapes_only=True, **options)
    return report, results[0]


def listed(report):
    return [re.search("`(.*?)`", entry)[1] for entry in report.unchecked]


def verdict(program, **options):
    report = ag.check_torch(program, **options)
    found = [str(finding) for finding in (*report.findings, *report.warnings)]
    # A write through NumPy is known by the bytes that have changed, which do depend on the values.
    return [re.sub("bytes .* of", "", each) if "through numpy" in each else each for each in found]


@pytest.mark.parametrize("large", [16, 4096])
def test_verdicts_are_those_of_a_full_run(large, monkeypatch):
    monkeypatch.setattr(shapes_only, "LARGE", large)
    programs = [lambda p=p, fixed=fixed: p(fixed) for p in RACY for fixed in (False, True)]
    for program in programs + [lambda p=p: p("cuda") for p in CORRECT]:
        assert verdict(program, shapes_only=True) == verdict(program)


def test_small_tensors_have_their_values_and_nothing_is_listed():
    def program():
        weight = torch.randn(BIG).cuda()
        (weight * 2).sum()
        return (torch.arange(4.0, device="cuda") * 2).tolist(), torch.arange(BIG, device="cuda").sum().item()

    report, result = run(program)
    assert result == ([0, 2, 4, 6], BIG * (BIG - 1) // 2)
    assert not report.findings and not report.unchecked


@pytest.mark.parametrize(
    "name, use",
    [
        ("item", lambda x: x.sum().item()),
        ("item", lambda x: bool((x.argmax() + 1).cpu())),
        ("item", lambda x: float(x[3])),
        ("tolist", lambda x: x[:2].tolist()),
        ("repr", repr),
        ("numpy", lambda x: x.max().cpu().numpy()),
        ("nonzero", lambda x: (x > 0).nonzero()),
        ("equal", lambda x: torch.equal(x, x + 1)),
        ("index", lambda x: torch.arange(4, device=x.device)[x.topk(2).indices]),
        ("index", lambda x: x[x.argsort()]),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_value_that_was_never_computed_is_listed_once_with_its_line(name, use, device):
    def program():
        torch.ones(1, device="cuda")
        x = torch.randn(BIG, device=device)
        for _ in range(2):
            use(x)

    report, _ = run(program)
    assert listed(report) == [name] and f"{__file__}:" in report.unchecked[0]


def test_known_indices_into_a_blank_tensor_pick_exact_bytes():
    def program(row):
        table, side = torch.randn(4, BIG, device="cuda"), torch.cuda.Stream()
        index = torch.tensor([row], device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            table[1].zero_()
        table[index]
        torch.cuda.synchronize()

    assert not (report := run(lambda: program(0))[0]).findings and not report.unchecked
    [race] = run(lambda: program(1))[0].findings
    assert f"bytes {4 * BIG}:{8 * BIG}" in race.message


def test_made_up_values_are_harmless():
    def program():
        x = torch.randn(2, BIG, device="cuda")
        torch.multinomial(x[:, :8].softmax(-1), 1)
        torch.linalg.cholesky(x @ x.T)  # which all ones would fail
        out = torch.mul(x, 2, out=torch.empty(0, device="cuda"))
        return x.topk(3).indices.tolist(), x.isfinite().all().item(), x.isnan().any().item(), out.shape

    assert run(program)[1] == ([[0, 1, 2]] * 2, True, False, (2, BIG))


def test_a_tensor_that_is_overwritten_counts_as_computed_again():
    def program():
        total = torch.randn(BIG, device="cuda").sum()
        return total.fill_(3).item()

    report, result = run(program)
    assert result == 3 and not report.unchecked


def test_a_wrong_call_still_fails():
    with pytest.raises(RuntimeError, match="must match the size"):
        run(lambda: torch.ones(BIG, device="cuda") + torch.ones(BIG + 1, device="cuda"))


def test_a_dropped_tensor_is_freed_at_once_even_after_a_stand_in():
    def program():
        x, side = torch.ones(BIG, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            x[:4] * 2
        del x
        torch.ones(BIG, device="cuda")

    assert verdict(program, shapes_only=True) == verdict(program) != []


def test_saving_and_deterministic_mode():
    def program():
        torch.use_deterministic_algorithms(True)
        try:
            x = torch.empty(BIG, device="cuda")
        finally:
            torch.use_deterministic_algorithms(False)
        torch.save(x, io.BytesIO())

    assert listed(run(program)[0]) == ["save"]


def test_a_replay_passes_on_what_was_never_computed():
    def program():
        x, count = torch.randn(BIG, device="cuda"), torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = (x * 2).sum()
            count += 1
        graph.replay()
        graph.replay()
        return total.tolist(), count.item()

    report, result = run(program)
    assert result == (1, 2) and listed(report) == ["tolist"]


def test_a_named_profile_has_80_gib_and_a_profile_of_ones_own_is_kept():
    def hold(gib):
        tensors = [torch.ones(GIB, device="cuda") for _ in range(gib)]
        del tensors[4:]
        return torch.ones(4 * GIB, device="cuda").shape, torch.ones((gib - 8) * GIB, device="cuda").shape

    if sys.platform == "linux":
        assert not run(lambda: hold(80))[0].findings
    with pytest.raises(ag.ExhaustedError, match="--memory"):
        run(lambda: hold(9), profile=ag.DeviceProfile.named("cuda", memory=8 << 30))


def train_offload_and_replay():
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(2))).cuda()
    copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(8192, 8192).pin_memory().to("cuda", non_blocking=True)
    for _ in range(2):
        with torch.autograd.graph.save_on_cpu(pin_memory=True), torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x += (y := model(x))
    graph.replay()
    for row in y[:4096].split(16):  # small writes that add up
        row.fill_(1)


def use_collectives(rank):
    x = torch.ones(GIB // 2, device="cuda")
    whole, loss, count = torch.empty(GIB, device="cuda"), x.sum() if rank else x.new_ones(()), x.new_ones(1)
    for tensor in x, loss, count:
        dist.all_reduce(tensor)
    dist.all_gather_single(whole.view(torch.uint8), x.view(torch.uint8))
    dist.reduce_scatter_single(x, whole)
    torch.cuda.synchronize()
    assert count.item() == 2
    loss.tolist()


def on_a_rank():
    rank = ranked.join().rank
    before = peak_bytes()
    use_collectives(rank)
    assert peak_bytes() - before < 128 << 20
    dist.destroy_process_group()


@linux_only
def test_training_offloading_and_graphs_take_no_memory():
    with suppress(OSError), open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # starts the peak afresh
    before = peak_bytes()
    report, _ = run(train_offload_and_replay)
    assert not report.findings and not report.unchecked, str(report)
    assert peak_bytes() - before < 120 << 20  # each large tensor has 128 MiB or more


@linux_only
def test_ranks_send_no_blank_tensors_and_pass_on_what_is_made_up():
    report = ag.check_torch(on_a_rank, ranks=2, shapes_only=True, timeout=ranked.TIMEOUT)
    assert not report.findings and set(listed(report)) == {"tolist"}, str(report)


LLAMA = """
import re, sys, torch, transformers

config = transformers.LlamaConfig()  # its defaults are those of the 7B model
model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
assert model.num_parameters() > 6.7e9
prompt = torch.arange(3, 131, device="cuda")[None]
tokens = model.generate(prompt, max_new_tokens=3, num_beams=2, cache_implementation="offloaded")
assert tokens.shape[1] > 128
open(sys.argv[1], "w").write(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@linux_only
@pytest.mark.long
def test_a_7b_llama_generates_in_under_1_gb_and_its_race_is_found(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    script, peak = tmp_path / "llama.py", tmp_path / "peak"
    script.write_text(LLAMA)
    command = [sys.executable, "-m", "asyncgert", "check", "--shapes-only", "--json", script, peak]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert peak.exists(), done.stderr
    print(f"peak: {int(peak.read_text()) << 10:,} bytes")
    assert int(peak.read_text()) << 10 < 10**9
    races = [each["message"] for each in json.loads(done.stdout)["findings"] if each["kind"] == "race"]
    assert any("index_select" in race and "cache_utils.py" in race for race in races), done.stdout
