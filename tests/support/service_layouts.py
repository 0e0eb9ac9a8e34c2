import json

from transformers import AutoTokenizer

from tests.support.tiny_checkpoints import assistant, checkpoint, user
from trl import chat_template_utils


SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}

LAMP = {"name": "lamp", "description": "Switch a lamp"}

TOOLS = [{"type": "function", "function": LAMP | {"parameters": SCHEMA}}]

ROOM = {"room": "hall"}

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "lamp", "arguments": ROOM}}]}

SYSTEM = [{"role": "system", "content": "Be brief."}]

ASK, DONE = user("Light it."), assistant("Done.")


def agent(result="lit", opening=()):
    return {"messages": [*opening, *ASK, CALL, {"role": "tool", "content": result}, *DONE], "tools": json.dumps(TOOLS)}


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


HERMES = [
    {"from": "human", "value": "Light it."},
    {"from": "gpt", "value": '<tool_call>\n{"name": "lamp", "arguments": {"room": "hall"}}\n</tool_call>'},
    {"from": "tool", "value": "<tool_response>\nlit\n</tool_response>"},
    {"from": "gpt", "value": "Done."},
]

LISTING = f"Call these: <tools>{json.dumps(TOOLS)}</tools>"

CASES = {
    "Hermes": ({"conversations": HERMES, "tools": json.dumps(TOOLS)}, agent()),
    "Hermes with its own list": (
        {"conversations": [{"from": "system", "value": LISTING}, *HERMES], "tools": json.dumps(TOOLS)},
        agent(opening=[{"role": "system", "content": LISTING}]) | {"tools": None},
    ),
    "Responses columns": (
        {"instructions": "Be brief.", "input": "Light it.", "output": "Done."},
        {"prompt": SYSTEM + ASK, "completion": DONE},
    ),
    "Responses items": (
        {
            "messages": [
                turn("developer", {"type": "input_text", "text": "Be brief."}),
                turn("user", {"type": "input_text", "text": "Light it."}),
                {"type": "function_call", "call_id": "c", "name": "lamp", "arguments": json.dumps(ROOM)},
                {"type": "function_call_output", "call_id": "c", "output": "lit"},
                {"type": "message"} | turn("assistant", {"type": "output_text", "text": "Done."}),
            ],
            "tools": json.dumps(TOOLS),
        },
        agent(opening=SYSTEM),
    ),
    "Anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                *ASK,
                turn("assistant", {"type": "tool_use", "id": "c", "name": "lamp", "input": ROOM}),
                turn(
                    "user", {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "lit"}]}
                ),
                *DONE,
            ],
            "tools": [LAMP | {"input_schema": SCHEMA}],
        },
        agent(opening=SYSTEM),
    ),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be brief."}],
            "messages": [
                turn("user", {"text": "Light it."}),
                turn("assistant", {"toolUse": {"toolUseId": "c", "name": "lamp", "input": ROOM}}),
                turn("user", {"toolResult": {"toolUseId": "c", "content": [{"json": {"on": True}}]}}),
                turn("assistant", {"text": "Done."}),
            ],
            "toolConfig": {"tools": [{"toolSpec": LAMP | {"inputSchema": {"json": SCHEMA}}}]},
        },
        agent('{"on": true}', SYSTEM),
    ),
    "Gemini": (
        {
            "systemInstruction": turn("user", {"text": "Be brief."}, key="parts"),
            "contents": [
                turn("user", {"text": "Light it."}, key="parts"),
                turn("model", {"functionCall": {"name": "lamp", "args": ROOM}}, key="parts"),
                turn("user", {"functionResponse": {"name": "lamp", "response": {"on": True}}}, key="parts"),
                turn("model", {"text": "Done."}, key="parts"),
            ],
            "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
        },
        agent('{"on": true}', SYSTEM),
    ),
    "the_cauldron": (
        {"texts": [{"user": "Light it.", "assistant": "Done.", "source": "x"}]},
        {"messages": ASK + DONE},
    ),
    "ms-swift": (
        {"system": "Be brief.", "conversation": [{"human": "Light it.", "assistant": "Done."}]},
        {"messages": SYSTEM + ASK + DONE},
    ),
    "prompter": ({"messages": [{"role": "prompter", "content": "Light it."}, *DONE]}, {"messages": ASK + DONE}),
}


def qwen():
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    tokenizer.chat_template = chat_template_utils.qwen2_5_chat_template
    return tokenizer


def by_the_template(row):
    tools = json.loads(row.get("tools") or "null")
    return qwen().apply_chat_template(row.get("messages") or row["prompt"] + row["completion"], tools, tokenize=False)
