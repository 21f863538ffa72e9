import linecache

import pytest
import torch

import asyncgert as ag

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def checked(fn, *args, profile="cuda", devices=1, **kwargs):
    """The report and the result of a program that is modelled in full."""
    results = []
    report = ag.check_torch(lambda: results.append(fn(*args, **kwargs)), profile, devices=devices)
    assert report.unchecked == [], report.unchecked
    return report, results[0]


def clean(fn, *args, **kwargs):
    report, result = checked(fn, *args, **kwargs)
    assert not report.findings, str(report)
    return result


def findings(fn, *args, **kwargs):
    return checked(fn, *args, **kwargs)[0].findings


def kinds(fn, *args, **kwargs):
    return [finding.kind for finding in findings(fn, *args, **kwargs)]


def lines(finding):
    return [linecache.getline(*site).strip() for site in finding.sites]


def small_llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).eval()
