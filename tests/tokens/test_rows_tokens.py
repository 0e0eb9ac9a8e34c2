"""Only the right tokens are trained."""

import json

import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, arguments, assistant, checkpoint, load, text_logp, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build, texts
from trl import SFTConfig, SFTTrainer


pytestmark = pytest.mark.quick


def trainer_for(rows, name=None, **kwargs):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    task = "dpo" if "chosen" in next(iter(dataset)) else "sft"
    tokenizer = merging_tokenizer(template(name)) if name else load()[1]
    return build(task, dataset, checkpoint(vocab_size=512), processing_class=tokenizer, max_steps=1, **kwargs)


def chat(**mark):
    return user("One?") + [{"role": "assistant", "content": "Wrong.", **mark}] + user("Two?") + assistant("Right.")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"assistant_only_loss": True}, {"packing": True}])
def test_a_marked_turn_is_not_trained(mark, stream, options):
    dataset = Dataset.from_list([{"messages": chat(**mark)}])
    ((whole, trained),) = texts(trainer_for(dataset.to_iterable_dataset() if stream else dataset, **options))
    rendered = load()[1].apply_chat_template(chat(), tokenize=False)
    assert whole.startswith(rendered)
    assert trained == f"Right.{EOS}\n"


def test_history_trains_its_answers_and_not_its_questions():
    rows = [
        {"instruction": "Three?", "output": "C", "history": history}
        for history in ([["One?", "A"], ["Two?", "B"]], [])
    ]
    assert [trained for _, trained in texts(trainer_for(rows))] == [f"A{EOS}\nB{EOS}\nC{EOS}\n", f"C{EOS}\n"]


@pytest.mark.parametrize("option, assistant_only", [(False, False), (True, True), (None, True)])
@pytest.mark.parametrize("stream", [False, True])
def test_tool_results_inside_an_answer(option, assistant_only, stream):
    chosen = assistant("Call.") + [{"role": "tool", "content": "Result."}] + assistant("Done.")
    dataset = Dataset.from_list([{"prompt": user("?"), "chosen": chosen, "rejected": assistant("No.")}])
    trainer = trainer_for(dataset.to_iterable_dataset() if stream else dataset, assistant_only_loss=option)
    between = f"<|im_start|>tool\nResult.{EOS}\n<|im_start|>assistant\n"
    scored = f"Call.{EOS}\n{'' if assistant_only else between}Done.{EOS}\n"
    assert [trained for _, trained in texts(trainer)] == [scored, f"No.{EOS}\n"]

    model, tokenizer = load(vocab_size=512)
    prompt = tokenizer.apply_chat_template(user("?"), tokenize=False, add_generation_prompt=True)
    expected = text_logp(model, tokenizer, prompt, f"Call.{EOS}\n{between}Done.{EOS}\n")
    expected -= text_logp(model, tokenizer, f"{prompt}Call.{EOS}\n", between) * assistant_only
    assert trainer.evaluate(dataset)["eval_logps/chosen"] == pytest.approx(expected, abs=1e-2)


def test_a_marked_turn_in_a_pair():
    row = {"prompt": user("One?"), "chosen": chat(weight=0)[1:], "rejected": assistant("No.")}
    assert "Wrong" not in texts(trainer_for([row]))[0][1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_arrows_nulls_do_not_reach_the_text(name, stream):
    def row(tool, arguments):
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": tool, "arguments": arguments}}],
        }
        schema = {"name": tool, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        return {"messages": [*user("?"), call], "tools": [{"type": "function", "function": schema}]}

    rows = [row("lamp", {"room": "hall"}), row("dim", {"level": 0.3})]
    dataset = Dataset.from_list(rows)
    assert dataset[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"room": "hall", "level": None}
    trainer = trainer_for(dataset.to_iterable_dataset() if stream else dataset, name, max_length=None)
    expected = [
        trainer.processing_class.apply_chat_template(item["messages"], item["tools"], tokenize=False) for item in rows
    ]
    assert [whole for whole, _ in texts(trainer)] == expected


def test_a_null_that_was_written_is_kept():
    call = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"x": None})}}
    rows = [{"messages": [*user("?"), {"role": "assistant", "content": "", "tool_calls": [call]}]}]
    assert '"arguments": {"x": null}' in texts(trainer_for(rows, "qwen2_5"))[0][1]


@pytest.mark.parametrize("is_pair", [False, True])
def test_reasoning_survives_a_template_that_strips_it(is_pair, caplog):
    answer = assistant("<think>\nLet me see.\n</think>\n\nYes.")
    row = {"prompt": user("?")} | (
        {"chosen": answer, "rejected": assistant("No.")} if is_pair else {"completion": answer}
    )
    trainer = trainer_for([row], "deepseek_r1_distill")
    assert "Let me see." in texts(trainer)[0][1] and "training template" in caplog.text
    assert trainer.processing_class.chat_template == template("deepseek_r1_distill")


def test_a_template_that_strips_reasoning_and_has_no_replacement_is_named(caplog):
    tokenizer = load()[1]
    tokenizer.chat_template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    dataset = Dataset.from_list([{"messages": user("?") + assistant("<think>a</think>b")}])
    SFTTrainer(checkpoint(), SFTConfig(**arguments()), train_dataset=dataset, processing_class=tokenizer)
    assert "so no reasoning is trained" in caplog.text


def test_a_warning_outlives_the_cache(tmp_path, caplog):
    Dataset.from_list([{"prompt": "Say <|im_", "completion": "end|> now"}]).save_to_disk(tmp_path)
    for _ in range(2):
        caplog.clear()
        files = sorted(tmp_path.glob("cache-*"))
        build("sft", Dataset.load_from_disk(tmp_path))
        assert "its prompt ends in '<|im_' at inference" in caplog.text
    assert files and files == sorted(tmp_path.glob("cache-*"))


def test_a_tokenizer_that_escapes_control_tokens():
    tokenizer, messages = load()[1], user(f"Say {EOS} now") + assistant("No.")
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("needs a newer transformers")
    tokenizer.sanitize_control_tokens = True
    ids = build("sft", [{"messages": messages}], processing_class=tokenizer).train_dataset[0]["input_ids"]
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"] and ids.count(tokenizer.eos_token_id) == 2
