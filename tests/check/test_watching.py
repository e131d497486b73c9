"""What a check does to a script's files and runs, what it cannot watch, and where its result goes."""

import json
import os
import shutil
import socket
import sys

import pytest

from parallelx.result import Result
from tests.check.conftest import processes_in, start_check
from tests.helpers import command, failed_checks, finish, passed
from tests.planted.scripts import SCRIPTS
from tests.reporting.conftest import logged_in, server  # noqa: F401
from tests.reporting.wandb_files import read_runs

pytestmark = pytest.mark.slow


def test_earlier_checkpoints_stay_as_they_are(checked, tmp_path):
    names = ("last.pt", "older.pt", "saved/model.safetensors", "saved/config.json", "state.json")
    files = [tmp_path / name for name in names]
    (tmp_path / "saved").mkdir()
    for file in files:
        file.write_text("a week of work")
        os.utime(file, (0, 0))
    script = """
        import shutil
        shutil.rmtree("saved")
        model.save_pretrained("saved")
        AutoModelForCausalLM.from_pretrained("saved")
        for step, batch in enumerate(loader()):
            train(batch)
            torch.save(model.state_dict(), "last.pt")
            model.save_pretrained("saved")
            (saver := torch.multiprocessing.Process(target=torch.save, args=({}, "last.pt"))).start()
            saver.join()
            with open("last.pt", "wb") as file:
                torch.save(model.state_dict(), file)
            open("state.json", "a").write(" ")
            open("state.json", "w").write("{}")
            open(f"step-{step}.pickle", "w").write("trained")
            os.system("rm -f older.pt")
    """
    result = passed(checked(script))
    assert {file.read_text() for file in files} == {"a week of work"}
    assert result.coverage.replayed_steps == [1, 2, 3]
    assert not list(tmp_path.glob("step-*")) and len(os.listdir(tmp_path / "saved")) == 2


def test_the_scripts_run_gets_no_step_and_the_result_is_an_ordinary_one(checked, tmp_path, logged_in):  # noqa: F811
    script = """
        import sys, wandb
        sys.argv += ["--api-key", "Zq7xLm2Vb9Tr"]
        with wandb.init(mode="online", config={"own_setting": 1}) as run:
            print("a private row")
            train(collate(rows(2)))
            run.log({"watched_loss": 1})
            # `finish` without the check's hooks, so that all that the run holds gets to the server.
            wandb.Run._finish.__wrapped__(run)
    """
    result = passed(checked(script, "--wandb=offline", cold=True))
    assert any("finish its W&B run" in note for note in result.notes)
    assert b"own_setting" in logged_in.received and logged_in.finished_ids
    assert not any(text in logged_in.received for text in (b"watched_loss", b"private row", b"Zq7xLm2Vb9Tr"))
    (run,) = read_runs(tmp_path / "out")
    assert run.finished and run.summary["verdict"] == "pass" and run.name == "train.py check single"
    status, screen = command("report out", tmp_path)
    assert status == 0 and "train.py check" in screen and "PASS" in screen


def test_a_head_of_the_scripts_own_with_two_optimizers_and_earlier_state(checked):
    script = """
        backbone, head = model.model, torch.nn.Linear(64, 2)
        optimizer = torch.optim.AdamW(backbone.parameters())
        other = torch.optim.RMSprop(head.parameters())
        for each in backbone.parameters():
            optimizer.state[each] = {"step": torch.tensor(7.0), "exp_avg": each.data / 9, "exp_avg_sq": each.data**2}
        for batch in loader():
            head(backbone(batch["input_ids"]).last_hidden_state).square().mean().backward()
            torch.nn.utils.clip_grad_norm_([*backbone.parameters(), *head.parameters()], 0.1)
            other.step(); optimizer.step()
            optimizer.zero_grad(); other.zero_grad()
    """
    result = checked(script)
    assert result.verdict == "partial" and "the loss itself was not checked" in result.reason
    assert "loss" not in {check.name for check in result.checks} and "PARTIAL" in checked.screen
    assert passed(checked(script, "--own-loss")).config["model"]["classes"] == ["LlamaForCausalLM", "Linear"]


def test_classes_and_settings_of_the_scripts_own(checked):
    script = """
        import transformers
        class Classifier(transformers.LlamaPreTrainedModel):
            def __init__(self, config, classes):
                super().__init__(config)
                self.model, self.head = transformers.LlamaModel(config), torch.nn.Linear(64, classes)
                self.post_init()
            def forward(self, input_ids, labels):
                logits = self.head(self.model(input_ids).last_hidden_state[:, -1])
                return torch.nn.functional.cross_entropy(logits, labels), logits
        class Sign(torch.optim.Optimizer):
            def __init__(self, parameters, lr):
                super().__init__(parameters, {"lr": lr})
            def step(self):
                for group in self.param_groups:
                    for each in group["params"]:
                        each.data -= group["lr"] * each.grad.sign()
        model = Classifier(model.config, 5)
        model(torch.ones(1, 2).long(), torch.ones(1).long())
        model.config.pad_token_id = 0
        optimizer = Sign(model.parameters(), 1e-3)
        for batch in loader():
            model(batch["input_ids"], batch["input_ids"][:, 0] % 5)[0].backward()
            optimizer.step(); optimizer.zero_grad()
    """
    assert "loss" in {check.name for check in passed(checked(script)).checks}


def test_a_checkpoint_that_transformers_leaves_untied_is_no_fault(checked):
    script = """
        model.config.tie_word_embeddings = True
        model.save_pretrained("pretrained")
        model = AutoModelForCausalLM.from_pretrained("pretrained")
        assert model.lm_head.weight is not model.model.embed_tokens.weight
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in loader():
            train(batch)
    """
    passed(checked(script))


def test_lost_micro_batches_in_evaluation_mode_under_an_outside_loss(checked):
    script = """
        model.eval()
        for micro_batches in steps_of(loader(), 2):
            for batch in micro_batches:
                loss = model(batch["input_ids"]).logits.square().mean()
            loss.backward()
            optimizer.step(); optimizer.zero_grad()
    """
    assert checked(script).reason.startswith("Micro-batches lost")


def test_a_hook_on_the_logits_acts_on_the_models_own_loss_as_it_does_unwatched(checked):
    script = """
        for batch in loader():
            output = model(**batch)
            output.logits.register_hook(lambda gradient: gradient / 3)
            output.loss.backward()
            optimizer.step(); optimizer.zero_grad()
    """
    assert "0.3333 times" in checked(script).reason


def test_labels_are_checked_where_the_loss_picks_its_positions_first(checked):
    script = """
        for batch in loader():
            logits, labels = model(batch["input_ids"]).logits[:, :-2], batch["labels"][:, 2:]
            torch.nn.functional.cross_entropy(logits[labels >= 0], labels[labels >= 0]).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    assert checked(script).reason.startswith("Labels shifted twice")


def test_a_file_that_patches_a_library_on_import_does_not_patch_the_reference(checked, tmp_path):
    (tmp_path / "fast.py").write_text(
        "import transformers\n"
        "from transformers.models.llama import modeling_llama\n"
        "modeling_llama.LlamaRMSNorm.forward = lambda self, x: self.weight * x\n"
        "class Fast(transformers.LlamaForCausalLM): pass\n"
    )
    script = """
        import fast
        model.__class__ = fast.Fast
        for batch in loader():
            train(batch)
    """
    assert checked(script).reason.startswith("Changed forward: the script has replaced LlamaRMSNorm.forward")


def test_a_wrong_update_fails(checked):
    script = """
        optimizer.register_step_post_hook(lambda *_: model.lm_head.weight.data[5].add_(1e-4))
        for batch in loader():
            train(batch)
    """
    assert failed_checks(checked(script)) == {"weights": "lm_head.weight"}


def test_a_change_to_one_weight_does_not_hide_that_anothers_update_is_undone(checked):
    script = """
        head = model.lm_head.weight.detach().clone()
        for batch in loader():
            train(batch)
            model.model.embed_tokens.weight.data.mul_(0.99)
            model.lm_head.weight.data.copy_(head)
    """
    assert failed_checks(checked(script)) == {"weights": "lm_head.weight"}


def test_a_skipped_save_is_not_read_from_an_older_file(checked, tmp_path):
    (tmp_path / "last.safetensors").write_text("a week of work")
    script = """
        from safetensors.torch import save_file
        for batch in loader():
            train(batch)
            save_file({}, filename="last.safetensors")
            open("last.safetensors").read()
    """
    assert any("about to use last.safetensors" in note for note in passed(checked(script)).notes)


def test_a_script_that_misses_a_skipped_save_gets_a_verdict_on_its_steps(checked):
    script = """
        import subprocess
        for batch in loader():
            train(batch)
            torch.save(model.state_dict(), "partial.pt")
            subprocess.run(["mv", "partial.pt", "last.pt"], check=True)
    """
    assert any("needed partial.pt" in note for note in passed(checked(script)).notes)


def test_sixteen_bits_do_not_hide_slightly_wrong_weights(checked):
    script = """
        data = [{"input_ids": list(range(2, 2 + length))} for length in (30, 31) * 3]
        for micro_batches in steps_of(data, 2):
            for row in micro_batches:
                with autocast(torch.bfloat16):
                    (model(**collate([row])).loss / 2).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    result = checked(script)
    assert failed_checks(result) == {"loss": "its weights"} and result.reason.startswith("Mean of means")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            "seen = []; model.model.layers[0].register_forward_hook(lambda *call: seen.append(call[-1]))\n"
            "for batch in loader():\n"
            "    (model(**batch).loss + seen.pop().square().sum()).backward()\n"
            "    optimizer.step(); optimizer.zero_grad()",
            "other than through a call that can be replayed",
        ),
        (
            "weight = torch.ones(2, requires_grad=True); optimizer = torch.optim.SGD([weight])\n"
            "while True: weight.sum().backward(); optimizer.step()",
            "no backward reaches the output of a module",
        ),
    ],
)
def test_what_cannot_be_watched_is_unsupported(script, words, checked):
    result = checked(script)
    assert result.verdict == "unsupported" and words in result.reason


def test_a_check_on_each_machine_gives_one_result(tmp_path):
    for name in ("common.py", "distillation.py"):
        shutil.copy(SCRIPTS / name, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port = listening.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    checks = [
        start_check(tmp_path, *launch, f"--master-port={port}", f"--node-rank={node}", "distillation.py")
        for node in range(2)
    ]
    for status, screen in map(finish, checks):
        assert status == 0 and "PASS  distillation.py check dp2 DDP" in screen, screen
    notes = " ".join(Result.load(tmp_path / "out").notes)
    assert "The loss is a sum over each row's target tokens" in notes and "not checked: GPT2LMHeadModel" in notes
    assert json.loads((tmp_path / "out/result.json").read_text())["format"] == 1
    assert not processes_in(tmp_path) and len(list(tmp_path.glob("out/logs/command*.log"))) == 2
