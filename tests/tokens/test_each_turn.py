"""With `train_each_turn`, each answer is trained once, after the tokens that it follows at inference."""

import json
import re

import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, image, load, user
from tests.support.tiny_families import TEMPLATES, merging_tokenizer, template
from tests.support.trainers import build, texts, trained_weights
from trl.fork.data.task import Task
from trl.fork.tokens.encoder import Encoder
from trl.fork.tokens.render import Renderer


CALL = {"id": "123456789", "type": "function", "function": {"name": "lamp", "arguments": {"room": "hall"}}}
TOOLS = [{"type": "function", "function": {"name": "lamp", "description": "?", "parameters": {"properties": {}}}}]
RESULT = {"role": "tool", "name": "lamp", "tool_call_id": "123456789", "content": "glowing"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
AGENT = [*user("Light it."), CALLING, RESULT, *assistant("Done."), *user("Thanks."), *assistant("Welcome.")]


def thinking(turns):
    return [
        message
        for number in range(turns)
        for message in user(f"Q{number}?") + assistant(f"<think>\nR{number}.\n</think>\n\nA{number}.")
    ]


def on(name, rows, **options):
    tokenizer = merging_tokenizer(template(name), eos=EOS)
    return build("sft", rows, checkpoint(vocab_size=512), processing_class=tokenizer, **options)


def answers(parts):
    """The tokens before each trained run, and the run."""
    for ids, labels in ((part.sequences[0].ids, part.sequences[0].labels.tolist()) for part in parts):
        for run in re.finditer("1+", "".join("01"[label != -100] for label in labels)):
            yield ids[: run.start()], ids[run.start() : run.end()]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("each_turn", [True, None])
def test_every_shipped_template(name, each_turn):
    tokenizer = merging_tokenizer(template(name))
    encoder = Encoder(Task.SFT, Renderer(tokenizer, trains_prompt=True, assistant_only=each_turn), each_turn=each_turn)
    cases = [(thinking(3), None, ["A0.", "A1.", "A2."]), (AGENT, TOOLS, ["hall", "Done.", "Welcome."])]
    for messages, tools, words in cases:
        kwargs = {"enable_thinking": True}
        places = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        try:
            wholes = [
                tokenizer.apply_chat_template(messages[: at + 1], tools, tokenize=False, **kwargs) for at in places
            ]
        except Exception:  # it takes no tools, or only parts
            continue
        row = {"messages": messages, "tools": tools, "chat_template_kwargs": kwargs}
        if not all(word in whole for word, whole in zip(words, wholes, strict=True)):
            continue  # it drops tool calls, which the label check names
        found = list(answers(encoder([row])[0]))
        assert len(found) == 3
        for number, (at, (prompt, answer)) in enumerate(zip(places, found, strict=True)):
            asked = tokenizer.apply_chat_template(
                messages[:at], tools, add_generation_prompt=True, return_dict=False, **kwargs
            )
            assert (prompt + answer)[: len(asked)] == asked
            # By default, a `generation` block may take in some of the answer's header
            assert len(prompt) == len(asked) if each_turn else len(prompt) <= len(asked)
            text = tokenizer.decode(answer)
            assert [word in text for word in words] == [other == number for other in range(3)]
            if not tools and (f"R{number}." in wholes[number] or name.startswith("deepseek_r1")):
                assert f"R{number}." in text


@pytest.mark.parametrize("name, key", [("gptoss", "thinking"), ("qwen3", "reasoning_content")])
def test_reasoning_in_a_field_of_its_own(name, key):
    messages = user("Q0?") + [assistant("A0.")[0] | {key: "R0."}] + user("Q1?") + [assistant("A1.")[0] | {key: "R1."}]
    first, second = texts(on(name, [{"messages": messages}], train_each_turn=True))
    assert "R0." in first[1] and "R1." in second[1] and "R0." not in second[0]


def test_an_answer_without_reasoning_closes_what_the_prompt_opened():
    ((whole, trained),) = texts(
        on("deepseek_r1_distill", [{"messages": user("Q?") + assistant("A.")}], train_each_turn=True)
    )
    assert whole.count("<think>") == 1 and trained.startswith("\n</think>\n\nA.")


def test_reasoning_that_the_prompt_rules_out():
    with pytest.raises(ValueError, match="Row 0 .*message 1 has reasoning.*enable_thinking"):
        on(
            "qwen3",
            [{"messages": thinking(1), "chat_template_kwargs": {"enable_thinking": False}}],
            train_each_turn=True,
        )


def split(messages, **more):
    places = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    return [{"prompt": messages[:at], "completion": messages[at : at + 1], **more} for at in places]


SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2}


@pytest.mark.parametrize("name, sequences", [("qwen3", 5), ("qwen2_5", 2)])
def test_weights_equal_those_from_rows_split_by_hand(name, sequences):
    chats = [thinking(3), thinking(2)]
    ours = on(name, [{"messages": chat} for chat in chats], train_each_turn=True, per_device_train_batch_size=2, **SGD)
    assert len(texts(ours)) == sequences
    theirs = on(name, [row for chat in chats for row in split(chat)], per_device_train_batch_size=5, **SGD)
    torch.testing.assert_close(trained_weights(ours), trained_weights(theirs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rewrites", [False, True])
def test_images(rewrites):
    pictured = user([{"type": "image"}, {"type": "text", "text": "And?"}])
    messages, images = pictured + assistant("Hm|Cat.") + pictured + assistant("So|Dog."), [image(), image(84, 56, 1)]

    def trainer(rows, **options):
        processor = load("qwen2_vl")[1]
        if rewrites:
            rule = "(render(message.content) if loop.last else render(message.content).split('|')[-1])"
            processor.chat_template = processor.chat_template.replace(
                "generation %}{{ render(message.content)", "generation %}{{ " + rule
            )
        dataset = Dataset.from_list(rows, on_mixed_types="use_json")
        return build("sft", dataset, checkpoint("qwen2_vl"), processing_class=processor, **SGD, **options)

    ours = trainer([{"messages": messages, "images": images}], train_each_turn=True)
    assert len(texts(ours)) == 1 + rewrites
    theirs = trainer(
        [row | {"images": images[:count]} for count, row in enumerate(split(messages), 1)], check_dataset_labels=False
    )
    torch.testing.assert_close(trained_weights(ours), trained_weights(theirs), atol=1e-5, rtol=1e-4)


def test_max_length_names_the_turns_that_it_drops(caplog):
    trainer = on("qwen3", [{"messages": thinking(1)}, {"messages": thinking(4)}], train_each_turn=True, max_length=36)
    assert "Row 1 of the train dataset: for 2 of its answers" in caplog.text
    assert [re.findall(r"R\d", trained) for _, trained in texts(trainer)] == [["R0"], ["R0"], ["R1"]]


def test_the_check_shows_each_turn():
    report = on("qwen3", [{"messages": [*thinking(3), *user("Bye.")]}], train_each_turn=True).check_labels()
    assert not report.findings and len(json.loads(json.dumps(report.to_dict()))["later_samples"]) == 2
    assert all(f"trained | R{number}." in str(report) for number in range(3))


@pytest.mark.parametrize(
    "name, options, differs",
    [
        ("qwen3", {}, False),
        ("qwen3", {"assistant_only_loss": True}, True),
        ("qwen2_5", {}, False),
        ("deepseek_r1_distill", {}, False),
        ("deepseek_r1_distill", {"packing": True}, True),
    ],
)
def test_where_one_sequence_must_do_a_warning_names_the_option(name, options, differs, caplog):
    on(name, [{"messages": thinking(3)}], **options)
    assert ("context_differs" in caplog.text) == ("`train_each_turn`" in caplog.text) == differs


@pytest.mark.parametrize(
    "row, options, message",
    [
        ({"text": "A."}, {}, "Row 0 .*not a conversation"),
        ({"messages": user("Q?")}, {}, "Row 0 .*Give it an assistant turn"),
        ({"messages": [user("Q?")[0] | {"weight": 1}, *assistant("A.")]}, {}, "Row 0 .*message 0 is to be trained"),
        ({"messages": thinking(1)}, {"packing": True}, "does not go with `packing`"),
    ],
)
def test_refusals(row, options, message):
    with pytest.raises(ValueError, match=message):
        build("sft", [row], train_each_turn=True, **options)


def test_a_long_conversation_is_not_tokenized_for_each_turn(monkeypatch):
    turns = [turn for number in range(200) for turn in (*user(f"Why {number}?"), *assistant("So."))]
    kind, sizes = type(load()[1]), []
    encode = kind._encode_plus
    monkeypatch.setattr(
        kind, "_encode_plus", lambda self, text, **kwargs: sizes.append(len(str(text))) or encode(self, text, **kwargs)
    )
    trainer = build("sft", [{"messages": turns}], train_each_turn=True, max_length=99_999)
    batch = trainer.data_collator([trainer.train_dataset[0]])
    decode = trainer.processing_class.decode
    assert decode(batch["labels"][batch["labels"] != -100]) == "So.<|im_end|>\n" * 200
    assert 0 < sum(sizes) < 12 * len(decode(batch["input_ids"][0]))
