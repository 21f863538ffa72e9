import copy

import pytest
import torch

from tests.frontends.torch.support import clean


def draw(device="cuda", generator=None):
    return torch.rand(3, device=device, generator=generator).tolist()


def drawn_from(seed, count=1):
    generator = torch.Generator().manual_seed(seed)
    return [draw("cpu", generator) for _ in range(count)]


def test_one_seed_for_all_gives_the_numbers_of_a_cpu_run():
    def program():
        torch.cuda.manual_seed(9)
        torch.manual_seed(1)
        torch.cuda.manual_seed_all(1)
        return [draw("cpu"), draw(), draw(generator=torch.cuda.default_generators[0])]

    assert clean(program) == drawn_from(1, 3)


def test_a_devices_own_seed_leaves_the_cpu_and_other_devices_alone():
    def program():
        torch.manual_seed(1)
        torch.cuda.manual_seed(2)
        assert (torch.initial_seed(), torch.cuda.initial_seed()) == (1, 2)
        return [draw(), torch.empty(3, device=0).uniform_().tolist()], [draw("cpu"), draw("cuda:1")]

    assert clean(program, devices=2) == (drawn_from(2, 2), drawn_from(1, 2))


def test_a_replay_draws_from_the_devices_own_seed():
    def program():
        torch.cuda.manual_seed(2)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x = torch.rand(3, device="cuda")
        return [(graph.replay(), x.tolist())[1] for _ in range(2)]

    assert clean(program) == drawn_from(2, 2)


def test_a_state_is_set_in_a_lazy_call_or_shared_with_another_generator():
    def program():
        default, state, first = torch.cuda.default_generators[0], torch.cuda.get_rng_state(), draw()
        torch.cuda._lazy_call(lambda: default.set_state(state))
        assert draw() == first
        original, other = default.graphsafe_get_state(), torch.Generator("cuda").manual_seed(3)
        expected = draw(generator=original.clone_state())
        default.graphsafe_set_state(other)
        assert [draw(), draw(generator=other)] == drawn_from(3, 2)
        default.graphsafe_set_state(original)
        assert draw() == expected

    clean(program)


@pytest.mark.parametrize(("device", "profile"), [("cuda", "cuda"), ("npu:0", "ascend")])
def test_a_generator_knows_its_device_and_goes_back_to_an_offset(device, profile):
    def program():
        generator = torch.Generator(device=device).manual_seed(4)
        assert isinstance(generator, torch.Generator) and torch.Generator().device.type == "cpu"
        assert generator.device == copy.deepcopy(generator).device == torch.device(device)
        assert generator.get_offset() == 0
        first, offset, second = draw(device, generator), generator.get_offset(), draw(device, generator)
        assert draw(device, generator.set_offset(offset)) == second
        assert draw(device, generator.set_offset(400)) not in (first, second)
        assert generator.initial_seed() == 4
        return [draw(device, generator.set_offset(0)), second]

    assert clean(program, profile=profile) == drawn_from(4, 2)
