"""A test of adapters on the GPU's path, for both folders that run in processes of their own."""

from disagg_worker.core.adapters import LoraLimits
from disagg_worker.core.sequence import NONE
from tests.gpu.harness import prompt, reference_for, run, runner_for, scheduled, tables
from tests.support.adapters import load_adapters, random_adapter


def test_one_graph_serves_any_mix_of_adapters_loaded_after_its_capture(model, tmp_path):
    folders = [random_adapter(model, tmp_path / str(rank), rank, rank) for rank in (3, 8, 6)]
    settings = {"lora": LoraLimits(slots=2, max_rank=8), "graph_sizes": (4,)}

    def answers(runner):
        def seqs(tokens, start, slots):
            blocks = (tables(runner, [index]) for index in range(len(slots)))
            return [
                scheduled(tokens, start, t, adapter=s) for t, s in zip(blocks, slots, strict=True)
            ]

        load_adapters(runner, folders[:2])
        yield run(runner, seqs(prompt(5), 0, [1, NONE, 0]))
        yield run(runner, seqs([7], 5, [1, NONE, 0]))
        load_adapters(runner, folders[2:])
        yield run(runner, seqs([9], 6, [0, 1]))

    runner = runner_for(model, **settings)
    expected = list(answers(reference_for(model, **settings)))
    assert len(set(expected[0])) == 3
    assert list(answers(runner)) == expected
    assert runner.model.ops.capturable
    assert runner.model.ops.kernel_names()["add_lora"] == "triton"
