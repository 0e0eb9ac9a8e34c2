import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import checkpoint, load, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build


QUESTIONS = ["Why?", "Hi", "Name a colour.", "Where?"]

CHATS = [{"prompt": user(question)} for question in QUESTIONS]


def length(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trainer_for(rows=CHATS, model=None, config=None, **kwargs):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    kwargs.setdefault("reward_funcs", None if "reward_model" in kwargs else length)
    return build("ppo", dataset, model, **{"max_steps": 1, "stop_token": "eos"} | (config or {}) | kwargs)


def reward_folder(kind, folder):
    torch.manual_seed(0)
    if kind == "same":
        model, tokenizer = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1), load()[1]
    else:
        tokenizer = merging_tokenizer(template("gemma3"))
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.5}
        sizes |= {"pooler_hidden_size": 16} if kind == "deberta-v2" else {}
        model = AutoModelForSequenceClassification.from_config(
            transformers.AutoConfig.for_model(kind, num_labels=1, **sizes)
        )
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)
