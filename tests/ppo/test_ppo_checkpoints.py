import shutil
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import arguments, checkpoint, load, logged, run_two_processes
from tests.support.trainers import build
from trl.experimental.ppo import PPOConfig, PPOTrainer


DATASET = Dataset.from_dict({"input_ids": [[1, 20 + row, *range(60, 60 + row % 3)] for row in range(9)]})


def trainer_for(folder, kind="llama", **kwargs):
    torch.manual_seed(0)
    reward, value = (AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1) for _ in range(2))
    policy = (
        load("qwen2_vl")[0]
        if kind == "qwen2_vl"
        else load(**{"tie_word_embeddings": True} if kind == "tied" else {})[0]
    )
    if kind == "qwen2_vl":
        for model in (reward, value):
            model.resize_token_embeddings(264, mean_resizing=False)
    peft_config = pytest.importorskip("peft").LoraConfig(target_modules=["v_proj"]) if kind == "lora" else None
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_mini_batches": 2,
        "max_steps": 4,
    }
    options |= {"response_length": 3, "num_ppo_epochs": 2, "learning_rate": 1e-2, "num_sample_generations": 0}
    args = PPOConfig(
        **arguments(**options | {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1} | kwargs)
    )
    return PPOTrainer(
        args, load()[1], policy, None, reward, DATASET, value, eval_dataset=DATASET, peft_config=peft_config
    )


def weights(trainer):
    return torch.cat(
        [weight.flatten() for model in (trainer.policy_model, trainer.value_model) for weight in model.parameters()]
    )


def assert_resumes(folder, kind):
    unbroken, resumed = trainer_for(folder / "a", kind), trainer_for(folder / "b", kind)
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(folder / "a/checkpoint-2"))
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=1e-5 * torch.cuda.is_available(), rtol=0)
    assert logged(resumed, "objective/scores") == pytest.approx(logged(unbroken, "objective/scores"), abs=1e-4)
    assert sorted(path.name for path in (folder / "b").glob("*checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    return resumed


@pytest.mark.parametrize("kind", ["llama", "tied", "qwen2_vl", "lora"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    trainer = assert_resumes(tmp_path, kind)
    critic = AutoModelForSequenceClassification.from_pretrained(tmp_path / "b/checkpoint-4/value_model")
    assert torch.equal(critic.score.weight, trainer.value_model.score.weight.cpu())


def test_a_save_that_dies_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def save(value, path, real=torch.save):
        if "checkpoint-3" in str(path) and "scheduler" in str(path):
            raise KeyboardInterrupt
        real(value, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save)
        trainer_for(tmp_path / "a", save_total_limit=1).train()
    resumed, unbroken = trainer_for(tmp_path / "a", save_total_limit=1), trainer_for(tmp_path / "b")
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    torch.testing.assert_close(weights(resumed), weights(unbroken))
    assert [path.name for path in (tmp_path / "a").glob("*checkpoint-*")] == ["checkpoint-4"]


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"metric_for_best_model": "objective/kl", "greater_is_better": False, "load_best_model_at_end": True}
    trainer = trainer_for(tmp_path, eval_strategy="steps", eval_steps=1, save_total_limit=1, kl_estimator="k3", **best)
    trainer.train()
    *earlier, last = logged(trainer, "eval_objective/kl")
    assert min(earlier) < last and trainer.evaluate()["eval_objective/kl"] == pytest.approx(min(earlier))


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    trainer = trainer_for(folder)
    trainer.train()
    return folder, weights(trainer)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_a_missing_state_is_refused(first_run, tmp_path, name):
    folder = shutil.copytree(first_run[0] / "checkpoint-2", tmp_path / "copy")
    (folder / name).unlink()
    with pytest.raises(ValueError, match=f"it lacks {name}"):
        trainer_for(tmp_path).train(resume_from_checkpoint=str(folder))


@pytest.mark.parametrize("change", [{"per_device_train_batch_size": 4}, {"seed": 1}, {"stop_token_id": 7}])
def test_other_batches_are_refused(first_run, tmp_path, change):
    ((name, value),) = change.items()
    with pytest.raises(ValueError, match=rf"`{name}` was \w+ and is {value}"):
        trainer_for(tmp_path, **change).train(resume_from_checkpoint=str(first_run[0] / "checkpoint-2"))


@pytest.mark.parametrize("is_second_release", [False, True])
def test_a_later_checkpoint_of_an_earlier_run_is_passed_over(first_run, tmp_path, caplog, is_second_release):
    folder = tmp_path / "copy"
    trainer_for(folder, max_steps=2).train()
    shutil.copytree(f"{first_run[0]}/checkpoint-4", folder / "checkpoint-4")
    if is_second_release:
        for path in folder.rglob("*run.json"):
            path.unlink()
        (folder / "latest_checkpoint.txt").write_text("checkpoint-2\n")
    assert trainer_for(folder, max_steps=3).train(resume_from_checkpoint=True).global_step == 3
    assert "checkpoint-4 was left by an earlier run" in caplog.text


def test_a_reward_function_that_fails_costs_no_update(tmp_path):
    def judge(completion_ids, trainer_state, **kwargs):
        if trainer_state.global_step == 3 and not (tmp_path / "a/checkpoint-3").exists() and not outputs:
            raise TimeoutError
        return [float(sum(ids) % 2) for ids in completion_ids]

    outputs = []
    trainers = [
        build("ppo", DATASET, reward_funcs=judge, max_steps=4, save_strategy="steps", output_dir=tmp_path / name)
        for name in "aab"
    ]
    with pytest.raises(TimeoutError, match="checkpoint-3"):
        trainers[0].train()
    outputs.append(trainers[1].train(True))
    outputs.append(trainers[2].train())
    assert outputs[0].training_loss == pytest.approx(outputs[1].training_loss)
    torch.testing.assert_close(weights(trainers[1]), weights(trainers[2]))


def test_a_checkpoint_of_the_first_release_resumes(first_run, tmp_path):
    later = shutil.ignore_patterns("ppo_settings.json", "*run.json", "checkpoint-[34]")
    folder = shutil.copytree(first_run[0], tmp_path / "copy", ignore=later)
    with pytest.raises(ValueError, match="batch_size was 4 and is 8"):
        trainer_for(folder, per_device_train_batch_size=4).train(resume_from_checkpoint=True)
    trainer = trainer_for(folder)
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(trainer), first_run[1], atol=1e-5 * torch.cuda.is_available(), rtol=0)


def test_what_cannot_be_resumed_says_why(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=1)
    with pytest.raises(ValueError, match="no checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    trainer.train()
    shutil.rmtree(tmp_path / "checkpoint-1/value_model")
    with pytest.raises(ValueError, match="lacks value_model"):
        trainer.train(resume_from_checkpoint=True)


def test_two_processes(tmp_path):
    pytest.importorskip("peft")
    run_two_processes(__file__, tmp_path)
    assert (tmp_path / "llama/final/model.safetensors").exists() and (
        tmp_path / "lora/final/adapter_model.safetensors"
    ).exists()


if __name__ == "__main__":
    checkpoint()
    for kind in ("llama", "lora"):
        trainer = assert_resumes(Path(sys.argv[1], kind), kind)
        trainer.save_model(str(Path(sys.argv[1], kind, "final")))
        assert torch.equal(*trainer.accelerator.gather(weights(trainer).detach()[None]))
        assert trainer.state.episode == 32 and "eval_objective/scores" in trainer.evaluate(DATASET.select([0]))
