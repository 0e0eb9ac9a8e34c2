import json

import pytest
from transformers import AutoTokenizer

from trl import maybe_apply_chat_template


TOOLS = [{"function": {"name": "lamp"}}]


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_the_template_gets_the_tools_of_a_row(tools):
    tokenizer = AutoTokenizer.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2")
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ messages[0].content }}"
    )
    row = {"prompt": [{"role": "user", "content": "Lit?"}], "tools": tools}
    assert maybe_apply_chat_template(row, tokenizer)["prompt"] == "[lamp]Lit?"
