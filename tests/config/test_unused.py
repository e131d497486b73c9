"""A key that would change what is trained or saved is followed or refused."""

import pytest

from parallelx.config.compose import compose, sweep_overrides
from parallelx.errors import ConfigError

ROWS = f"data=text data.path={__file__}"
TUNE = f"task=finetune {ROWS}"


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("task=train task.epochs=2", "task.epochs"),
        ("task=train task.lr_schedule=cosine", "task.lr_schedule"),
        ("task=hybrid task.warmup_steps=2", "task.warmup_steps"),
        ("task=train task.save_every=2", "task.save_every"),
        (f"task=train {ROWS} data.eval_path={__file__}", "data.eval_path"),
        ("task=train optimizer=sgd", "optimizer"),
        ("task=train task.max_length=64", "task.seq_len"),
        ("task=train adapter=lora adapter.merge=true", "task.save=true"),
        ("task=train task.options.smoothing=0.1", "task.options"),
        ("task=train task.save=true task.prompts=hello", "data=prompts"),
        ("task=train task.save=true adapter=lora adapter.dropout=0.1", "adapter.dropout"),
        ("task=checkpoint task.lr=0.1", "task.lr"),
        (f"task=checkpoint {ROWS} task.steps=9", "untrained"),
        (f"{TUNE} save_tensors=true", "save_tensors"),
        ("task=forward task.save=true", "task.save"),
        ("adapter=lora task.epochs=3", "task=finetune"),
        (f"{TUNE} task.prompts=hello", "data=prompts"),
        (f"{TUNE} data.eval_rows=2", "data.eval_rows"),
        (f"{TUNE} task.lr=1e-3 optimizer.lr=1e-2", "optimizer.lr"),
        (f"{TUNE} adapter=lora adapter.dropout=0.1 task.dropout=false", "adapter.dropout"),
        ("task=train task.epochs=2 sweep.tasks=[train,forward]", "task.epochs"),
        ("parallel=fsdp2_zero1", "dp2_zero1"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(overrides, named):
    with pytest.raises(ConfigError, match=named):
        compose(overrides.split())


@pytest.mark.parametrize("overrides", ["task=forward task.lr=0.1", "task=train task.max_new_tokens=3"])
def test_a_key_that_changes_nothing_trained_or_saved_is_harmless(overrides):
    compose(overrides.split())


@pytest.mark.parametrize("tasks", ["task=train,finetune", "task=choice(train,finetune)", "task=glob([train,fine*])"])
def test_a_key_for_another_task_of_the_sweep_is_left_to_that(tasks):
    shared = f"{ROWS} task.lr_schedule=cosine optimizer=sgd task.lr=0.1".split()
    told = sweep_overrides([tasks, *shared], compose([tasks, *shared], sweep=True)[1])
    train, finetune = (compose([f"task={name}", *shared, *told])[0] for name in ("train", "finetune"))
    assert (train.task.lr_schedule, train.optimizer.name, train.task.lr) == ("constant", "adamw", 0.1)
    assert (finetune.task.lr_schedule, finetune.optimizer.name) == ("cosine", "sgd")


def test_an_experiment_names_its_tasks_too():
    assert "train" in compose(["experiment=tensor_parallel", "task=checkpoint"])[0].sweep.tasks
