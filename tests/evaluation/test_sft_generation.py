import json
import math
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback

from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    VISION_MODELS,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    logged,
    run_two_processes,
    user,
)
from tests.support.trainers import build
from trl import SFTConfig, SFTTrainer, TrlParser
from trl.fork.evaluation.metrics import bleu, chrf, exact_match, rouge_l


pytestmark = pytest.mark.quick


LIMIT = 6
QUESTIONS = ["Why?", "What is the longest river?", "Hi", "Name a colour.", "Where is Vienna, then?"]
ROWS = [{"prompt": question, "completion": "yes", "id": index} for index, question in enumerate(QUESTIONS)]


def trainer_for(rows=ROWS, model=None, train=None, **kwargs):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    options = {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": LIMIT}, "max_steps": 2}
    options |= {"per_device_eval_batch_size": 2, "eval_dataset": dataset}
    return build("sft", dataset if train is None else train, model, **options | kwargs)


def one_row(model, processor, prompt, images=None, **kwargs):
    media = {"images": images} if images else {}
    inputs = processor(text=[prompt], return_tensors="pt", add_special_tokens="<|im_start|>" not in prompt, **media)
    output = model.generate(**inputs.to(model.device), max_new_tokens=LIMIT, do_sample=False, **kwargs)
    return output[0, inputs["input_ids"].size(1) :].tolist()


def expected_text(prompts, model_type="llama", **kwargs):
    model, processor = load(model_type)
    return [
        processor.decode(one_row(model, processor, prompt, **kwargs), skip_special_tokens=True) for prompt in prompts
    ]


def written(trainer, name="eval-step-0", key=None):
    lines = Path(trainer.args.output_dir, "generations", f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)[key] if key else json.loads(line) for line in lines]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": True, "max_length": 40, "shuffle_dataset": True},
        {"max_length": 12, "dataloader_drop_last": True},
        {"padding_free": True},
    ],
)
def test_every_row_is_scored_once_and_the_loss_stays(options):
    predictions = expected_text(QUESTIONS)
    rows = [row | {"completion": f" {predictions[row['id']]}\n"} if row["id"] in (1, 4) else row for row in ROWS]
    trainer = trainer_for(rows, **options)
    metrics = trainer.evaluate()
    assert written(trainer) == [
        {"prompt": row["prompt"], "prediction": prediction, "reference": row["completion"], "id": row["id"]}
        for row, prediction in zip(rows, predictions, strict=True)
    ]
    assert metrics["eval_exact_match"] == 0.4 and logged(trainer, "eval_exact_match") == [0.4]
    assert metrics["eval_loss"] == trainer_for(rows, predict_with_generate=False, **options).evaluate()["eval_loss"]


def test_only_the_checkpoints_stop_tokens_apply():
    model, tokenizer = load()
    plain = [one_row(model, tokenizer, question) for question in QUESTIONS]
    stop = plain[0][0]
    model.generation_config.update(
        do_sample=True, temperature=5.0, repetition_penalty=9.0, min_new_tokens=5, eos_token_id=[3, stop]
    )
    seen = []
    trainer = trainer_for(model=model, compute_metrics=lambda p: seen.append(p) or {"mine": 1})
    metrics = trainer.evaluate()

    expected = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in plain]
    assert seen[0].predictions.tolist() == [ids + [0] * (LIMIT - len(ids)) for ids in expected]
    assert seen[0].label_ids.tolist() == [tokenizer.encode(f"yes{EOS}", add_special_tokens=False)] * 5
    assert metrics["eval_generation_mean_length"] == sum(map(len, expected)) / 5
    assert metrics["eval_generation_empty_share"] == sum(ids == [stop] for ids in expected) / 5
    assert metrics["eval_generation_limit_share"] == sum(ids[-1] not in (3, stop) for ids in expected) / 5
    assert metrics["eval_mine"] == 1 and model.generation_config.repetition_penalty == 9.0


@pytest.mark.parametrize("kwargs", [{"repetition_penalty": 3.0}, {"num_beams": 2}])
def test_the_users_settings_apply(kwargs):
    trainer = trainer_for(generation_kwargs={"max_new_tokens": LIMIT, **kwargs})
    trainer.evaluate()
    assert written(trainer, key="prediction") == expected_text(QUESTIONS, **kwargs)


def test_chat_rows_with_tools_and_template_kwargs():
    extra = {"tools": '[{"function": {"name": "zoom"}}]', "chat_template_kwargs": {"style": "dry"}}
    history = user("Hi") + assistant("Hello") + user("Why?")
    prompt = "Tools: zoom\nStyle: dry\n" + chat_prompt("Hi") + f"Hello{EOS}\n" + chat_prompt("Why?")
    for row in (
        {"prompt": history, "completion": assistant("So.")},
        {"messages": history + assistant("So.") + user("Ok")},
    ):
        trainer = trainer_for([row | extra])
        trainer.evaluate()
        assert written(trainer) == [
            {"prompt": prompt, "prediction": expected_text([prompt])[0], "reference": "So.", **extra}
        ]


def test_a_reasoning_template_gets_its_inference_prompt():
    tokenizer = load()[1]
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3_thinking_2507.jinja").read_text(encoding="utf-8")
    trainer = trainer_for([{"messages": user("Hi") + assistant("Yo")}], processing_class=tokenizer)
    trainer.evaluate()
    assert written(trainer, key="reasoning") == expected_text([chat_prompt("Hi") + "<think>\n"])


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_images(model_type):
    images = [[image(84, 56)], None, [image(seed=1), image(112, 56)], [image(seed=2)]]
    rows = [{"prompt": user("?"), "completion": assistant("cat"), "images": item} for item in images]
    trainer = trainer_for(rows, checkpoint(model_type))
    trainer.evaluate()
    expected = [
        expected_text([chat_prompt(IMAGE * len(item or []) + "?")], model_type, images=item)[0] for item in images
    ]
    assert written(trainer, key="prediction") == expected


def test_pretokenized_rows_fall_back_on_labels():
    ids = load()[1].encode(f"Why?yes{EOS}")
    trainer = trainer_for([{"input_ids": ids, "labels": [-100] * 5 + ids[5:]}])
    trainer.evaluate()
    assert written(trainer) == [{"prompt": "<s>Why?", "prediction": expected_text(["Why?"])[0], "reference": "yes"}]


def test_dicts_streams_and_a_limit():
    dataset = Dataset.from_list(ROWS)
    sets = {"a/b": dataset.select([4]), "stream": dataset.to_iterable_dataset()}
    trainer = trainer_for(sets, train=dataset, generation_max_samples=3, packing=True)
    for prefix, metrics in [("eval", trainer.evaluate()), ("new", trainer.evaluate(sets, metric_key_prefix="new"))]:
        assert {f"{prefix}_{name}_{key}" for name in sets for key in ("loss", "exact_match")} <= metrics.keys()
        assert written(trainer, f"{prefix}_a%2Fb-step-0", "id") == [4]
        assert written(trainer, f"{prefix}_stream-step-0", "prediction") == expected_text(QUESTIONS[:3])


def test_predict_with_and_without_references():
    trainer = trainer_for(generation_max_samples=1)
    output = trainer.predict(Dataset.from_dict({"prompt": QUESTIONS, "prediction": ["mine"] * 5}))
    assert trainer.processing_class.batch_decode(output.predictions, skip_special_tokens=True) == expected_text(
        QUESTIONS
    )
    assert output.label_ids is None and "test_exact_match" not in output.metrics
    assert written(trainer, "test-step-0", "row_prediction") == ["mine"] * 5
    rows = [{"prompt": "Hi", "completion": expected_text(["Hi"])[0]}]
    assert trainer.predict(Dataset.from_list(rows)).metrics["test_exact_match"] == 1


@pytest.mark.parametrize(
    "rows, options, message",
    [
        ([{"text": "No boundary."}], {}, "Row 0 of the eval dataset: it has no prompt"),
        ([{"input_ids": [1, 20, 3]}], {}, "Row 0 .* no prompt"),
        ([{"messages": user("a") + assistant("b")}, {"messages": user("a")}], {}, "Row 1 .* no answer"),
        (ROWS, {"generation_metrics": ["blue"]}, "Unknown generation metric 'blue'"),
        (ROWS, {"generation_kwargs": {"max_new_token": 3}}, "max_new_token"),
        (ROWS, {"generation_kwargs": {"max_length": 3}}, "max_new_tokens"),
        (ROWS, {"generation_kwargs": {"num_return_sequences": 2}}, "must be 1"),
    ],
)
def test_what_cannot_work_fails_at_construction(rows, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(rows, **options)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(ImportError, match="pip install sacrebleu"):
        trainer_for(generation_metrics=["chrf"])


@pytest.mark.parametrize("metric, best", [(exact_match, 1), (chrf, 100), (bleu, 100), (rouge_l, 1)])
@pytest.mark.parametrize("text", ["Vienna", "北京", "ありがとう", "Привет мир", "?", "The cat sat on the mat."])
def test_perfect_and_empty_answers(metric, best, text):
    pytest.importorskip("rouge_score" if metric is rouge_l else "sacrebleu")
    assert metric([text], [text]) == pytest.approx(best)
    assert metric([""], [text]) == metric([""], [""]) == 0


def test_scores_worked_by_hand():
    pytest.importorskip("rouge_score"), pytest.importorskip("sacrebleu")
    assert rouge_l(["a b c", "我爱北京"], ["a x c d e", "我爱上海"]) == pytest.approx(0.5)
    assert bleu(["a b c d"], ["a b c d e"]) == pytest.approx(100 * math.exp(1 - 5 / 4))


def test_a_row_that_a_metric_cannot_score_is_named_and_left_out(caplog):
    def halves(predictions, references, id):
        return [math.nan if number == 3 else number / 2 for number in id]

    assert trainer_for(generation_metrics=[halves]).evaluate()["eval_halves"] == (0 + 1 + 2 + 4) / 2 / 4
    assert "NaN in 1 row (3)" in caplog.text


def test_a_custom_metric_picks_the_best_model_and_stops_early():
    scores = iter([1, 3, 2, 9])
    trainer = trainer_for(
        generation_metrics=[lambda predictions, references, id: {"mine": next(scores), "last": id[-1]}],
        callbacks=[EarlyStoppingCallback(1)],
        **dict(eval_strategy="steps", save_strategy="steps", eval_steps=1, save_steps=1, max_steps=9),
        **dict(load_best_model_at_end=True, metric_for_best_model="mine"),
    )
    trainer.train()
    assert trainer.state.global_step == 3 and trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert logged(trainer, "eval_last") == [4] * 3 and len(written(trainer, "eval-step-3")) == 5


@pytest.mark.parametrize("lora", [False, True])
def test_training_is_unaffected(lora):
    weights = []
    for generate in (False, True):
        kwargs = {"peft_config": pytest.importorskip("peft").LoraConfig(target_modules=["v_proj"])} if lora else {}
        options = {"eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.05, "predict_with_generate": generate}
        sampling = {"do_sample": True, "max_new_tokens": LIMIT}
        trainer = trainer_for(model=checkpoint(attention_dropout=0.3), **kwargs, generation_kwargs=sampling, **options)
        trainer.train()
        weights.append(torch.cat([parameter.flatten() for parameter in trainer.model.parameters()]))
    assert torch.equal(*weights)

    trainer.args.generation_kwargs = {"max_new_tokens": LIMIT}
    predictions = trainer.predict(Dataset.from_list(ROWS[:1])).predictions[0].tolist()
    assert predictions == one_row(trainer.model.eval(), trainer.processing_class, QUESTIONS[0])


def test_an_exception_leaves_the_model_as_it_was():
    trainer = trainer_for()
    trainer.train()
    model, config = trainer.model, trainer.model.generation_config
    flags = [(module.training, vars(module).get("gradient_checkpointing")) for module in model.modules()]
    model.lm_head.register_forward_hook(lambda *args: 1 / 0)  # the loss does not call it, generation does
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate()
    assert flags == [(module.training, vars(module).get("gradient_checkpointing")) for module in model.modules()]
    assert model.training and model.generation_config is config and trainer.processing_class.padding_side == "right"


def test_command_line(tmp_path):
    command = ["--output_dir", str(tmp_path), "--use_cpu", "--report_to", "none", "--predict_with_generate"]
    command += ["--generation_kwargs", '{"max_new_tokens": 2}', "--generation_metrics", "exact_match", "operator.ne"]
    (args,) = TrlParser(SFTConfig).parse_args_and_config(command)
    metrics = SFTTrainer(checkpoint(), args, train_dataset=Dataset.from_list(ROWS)).evaluate(Dataset.from_list(ROWS))
    assert (metrics["eval_generation_mean_length"], metrics["eval_ne"]) == (2, 1)


def test_two_processes_with_an_uneven_split(tmp_path):
    run_two_processes(__file__, tmp_path)
    lines = (tmp_path / "generations/eval-step-2.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected_text(QUESTIONS)


if __name__ == "__main__":
    rows = [ROWS[0] | {"completion": expected_text(QUESTIONS[:1])[0]}, *ROWS[1:]]
    trainer = trainer_for(rows, output_dir=sys.argv[1], learning_rate=0.0, eval_strategy="steps", eval_steps=2)
    trainer.train()
    assert logged(trainer, "eval_exact_match") == [0.2]
    assert len(trainer.predict(Dataset.from_list(ROWS[:1])).predictions) == 1  # one process has nothing to do


def generation_mean_length(predictions, references):
    return 1.0


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"generation_metrics": [generation_mean_length]}, "Two metrics are named"),
        ({"generation_metrics": [lambda predictions, references: "good"]}, "returned 'good'"),
        ({"generation_max_samples": 0}, "must be at least 1"),
        ({"preprocess_logits_for_metrics": lambda logits, labels: logits}, "there are no logits"),
    ],
)
def test_options_that_cannot_give_a_score(options, cause):
    with pytest.raises(ValueError, match=cause):
        trainer_for(**options).evaluate()


def test_predicting_for_no_rows():
    with pytest.raises(ValueError, match="nothing to generate from"):
        trainer_for().predict(Dataset.from_list(ROWS).select([]))


def test_predicting_from_an_image_with_a_text_model():
    with pytest.raises(ValueError, match="Row 0 .*the model takes only text"):
        trainer_for().predict(Dataset.from_list([{"prompt": user("?"), "image": image()}]))
