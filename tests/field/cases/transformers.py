"""Generation with a tiny Llama, compared with the same model on the CPU. `make test` runs these too."""

from functools import cache

import torch

from tests.field import SLEEP, Edit, case

RELEASE = "transformers==5.27.1"
CACHE = "transformers.cache_utils"
BATCHING = "transformers.generation.continuous_batching"
PROMPT = [3, 1, 4, 1, 5]
WAIT_FOR_PREFETCH = "torch.cuda.default_stream(key_states.device).wait_stream(self.prefetch_stream)"
WAIT_FOR_OFFLOAD = "self.prefetch_stream.wait_stream(torch.cuda.default_stream(key_states.device))"
SLOW_PREFETCH = Edit(
    CACHE, "self.layers[layer_idx].prefetch()", f"{SLEEP}; self.layers[layer_idx].prefetch()"
)


def new_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.5, eos_token_id=None)
    return LlamaForCausalLM(config).eval()


def generate(device, **options):
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return new_llama().to(device).generate(torch.tensor([PROMPT], device=device), **options)


@cache
def on_the_cpu(beams):
    return generate("cpu", num_beams=beams)


def assert_generates(kind, beams=1, **options):
    actual = generate("cuda", cache_implementation=kind, num_beams=beams, **options)
    expected = on_the_cpu(beams)
    torch.testing.assert_close(torch.cat(actual.logits).cpu(), torch.cat(expected.logits), atol=1e-3, rtol=0)


@case(RELEASE, plant=Edit(CACHE, WAIT_FOR_PREFETCH))
def offloaded_cache():
    assert_generates("offloaded")


@case(RELEASE, plant=Edit(CACHE, WAIT_FOR_OFFLOAD))
def offloaded_static_cache():
    assert_generates("offloaded_static", disable_compile=True)


@case(
    RELEASE,
    finds=("race", "index_select"),
    fix=Edit(
        CACHE,
        "self.layers[layer_idx].reorder_cache(beam_idx)",
        "self.offloading and torch.cuda.synchronize(); self.layers[layer_idx].reorder_cache(beam_idx)",
    ),
    stall=SLOW_PREFETCH,
)
def offloaded_cache_with_beams():
    assert_generates("offloaded", beams=2)


@case(
    RELEASE,
    finds=("race", "cache_utils.py"),
    fix=Edit(CACHE, "torch.cuda.default_stream(", "torch.cuda.current_stream(", count=2),
    stall=SLOW_PREFETCH,
)
def offloaded_cache_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_generates("offloaded")


def assert_batches(**options):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    config = ContinuousBatchingConfig(
        page_size=8, num_blocks=8, max_batch_tokens=16, auto_switch_to_flash=False, **options
    )
    greedy = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    [result] = new_llama().cuda().generate_batch([PROMPT], greedy, config, warmup=False).values()
    assert PROMPT + result.generated_tokens == on_the_cpu(1).sequences[0].tolist()


@case(
    RELEASE,
    finds=("race", "input_outputs.py"),
    fix=Edit(
        f"{BATCHING}.model_runner",
        "# This is the stream on which the compute happens",
        "self.inputs_and_outputs.compute_stream.wait_stream(torch.cuda.current_stream())",
    ),
    stall=Edit(
        f"{BATCHING}.input_outputs",
        "= to_index_tensor(group_read_indices)",
        f"= (to_index_tensor(group_read_indices), {SLEEP})[0]",
    ),
)
def continuous_batching():
    assert_batches(use_async_batching=False, use_cuda_graph=False)


@case(RELEASE, plant=Edit(f"{BATCHING}.input_outputs", "self.compute_stream.wait_event(io_pair.h2d_over)"))
def asynchronous_batching():
    assert_batches(use_async_batching=True, use_cuda_graph=False)
