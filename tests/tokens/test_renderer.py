import pytest

from tests.support.tiny_checkpoints import assistant, user
from tests.support.tiny_families import merging_tokenizer, template
from trl.fork.data.example import Example
from trl.fork.tokens.render import Renderer


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma"])
def test_of_the_templates_own_tokens_the_answers_are_trained(name):
    tokenizer = merging_tokenizer(template(name))
    messages = user("Which tree?") + assistant("An oak.") + user("Which fish?") + assistant("A cod.")
    example = Example.from_row({"messages": messages}, tokenizer, "sft")
    (tokens,) = Renderer(tokenizer, assistant_only=True)(example).sequences
    assert tokens.ids == tokenizer.apply_chat_template(messages, return_dict=False)
    trained = tokenizer.decode(
        [token for token, is_trained in zip(tokens.ids, tokens.trained, strict=True) if is_trained]
    )
    assert "An oak." in trained and "A cod." in trained and "Which" not in trained
