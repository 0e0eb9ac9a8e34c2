import torch
from transformers import AutoModelForSequenceClassification, GenerationMixin

from tests.support.tiny_checkpoints import EOS, chat_prompt, checkpoint, load


QUESTIONS = ["Why?", "Name a tree.", "So?"]


def greedy(question):
    model, tokenizer = load()
    ids = tokenizer(chat_prompt(question), add_special_tokens=False, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, ids.size(1) :], skip_special_tokens=True)


def reward_model(folder):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)
    model.save_pretrained(folder), load()[1].save_pretrained(folder)

    def score(question, answer):
        return model(
            **load()[1](f"{chat_prompt(question)}{answer}{EOS}\n", add_special_tokens=False, return_tensors="pt")
        ).logits.item()

    return score


def saying(monkeypatch, ids):
    def generate(self, input_ids, **kwargs):
        return torch.cat([input_ids, torch.tensor([ids], device=input_ids.device)], dim=1)

    monkeypatch.setattr(GenerationMixin, "generate", generate)
