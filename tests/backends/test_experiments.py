import pytest

from parallelx.config.compose import compose


@pytest.mark.parametrize(("task", "compiler"), [("generate", "inductor"), ("train", "none")])
def test_tensor_parallel_compiles_generation_only(task, compiler):
    config, _ = compose(["experiment=tensor_parallel", f"task={task}"], sweep=True)
    assert (config.compile.name, config.task.cache) == (compiler, "static")


@pytest.mark.parametrize(("size", "layers"), [("full", 24), ("tiny", 2)])
def test_hybrid_engine_drops_eight_layers(size, layers):
    config, _ = compose(["experiment=hybrid_engine", f"model.size={size}"], sweep=True)
    assert config.model.config["num_hidden_layers"] == layers
