"""A model as a server would load it, and what it makes of some rows."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import is_peft_model, send_to_device
from tqdm.auto import tqdm
from transformers.utils import cached_file

from ..adapters.folders import has_file, is_adapter_folder
from ..generation_eval.decoding import Answer, generate_answers
from ..generation_eval.questions import Question
from ..rows import Renderer
from ..rows.collate import TRAINED, Batcher, joined
from ..rows.render import Encoded
from ..trainer.sft_config import SFTConfig
from ..trainer.utils import add_fused_lm_head, create_model_from_path, get_config_model_id, model_accepts_images


def is_reward_model(path: str) -> bool:
    """Raise a `ValueError` if there is no model at all."""
    name = "adapter_config.json" if is_adapter_folder(path) else "config.json"
    if not has_file(path, name):
        raise ValueError(f"There is no model or adapter at {path!r}. Give a stage's output folder, or a Hub id.")
    config = json.loads(Path(cached_file(path, name)).read_bytes())
    return config.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(config.get("architectures"))


class Candidate:
    def __init__(self, path: str, args: SFTConfig, dtype: str) -> None:
        self.args, self.is_reward_model = args, is_reward_model(path)
        trust = {"trust_remote_code": args.trust_remote_code}
        if self.is_reward_model:
            kind = transformers.AutoModelForSequenceClassification
            self.model = create_model_from_path(path, kind, num_labels=1, dtype=dtype, **trust).eval()
        else:
            self.model = create_model_from_path(path, dtype=dtype, **trust).eval()
            add_fused_lm_head(self.model.get_base_model() if is_peft_model(self.model) else self.model)
        kind = transformers.AutoProcessor if model_accepts_images(self.model) else transformers.AutoTokenizer
        self.renderer = Renderer(kind.from_pretrained(get_config_model_id(self.model.config), **trust))

    def _passes(self, rows: list[Encoded], label: str) -> Any:
        """Yield the model's inputs, and the mask of what is scored, for each batch."""
        size = self.args.per_device_eval_batch_size
        for start in tqdm(range(0, len(rows), size), label, leave=False, unit=" batches"):
            batch = rows[start : start + size]
            tokens, media = Batcher(self.renderer)(batch, range(start, start + len(batch)))
            media = {name: joined([value] * len(batch[0].sequences)) for name, value in media.items()}
            inputs = send_to_device(tokens | media, self.model.device)
            yield len(batch), inputs.pop(TRAINED), inputs

    @torch.no_grad()
    def log_probs(self, rows: list[Encoded]) -> list[list[tuple[float, int]]]:
        """For each sequence of each row, the log-probability of its scored tokens, and their number."""
        result: list[list[tuple[float, int]]] = []
        for count, scored, inputs in self._passes(rows, "Scoring"):
            labels = inputs["input_ids"].masked_fill(~scored, -100)
            logps = self.model(**inputs, labels=labels, fused_lm_head=True).log_probs.float().sum(1)
            pairs = list(zip(logps.tolist(), scored[:, 1:].sum(1).tolist(), strict=True))
            result += [pairs[row::count] for row in range(count)]
        return result

    @torch.no_grad()
    def rewards(self, rows: list[Encoded]) -> list[list[float]]:
        """A reward model's score for each sequence of each row."""
        tokenizer, result = self.renderer.tokenizer, []
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.model.config.get_text_config().pad_token_id = pad_id
        for count, _, inputs in self._passes(rows, "Rewarding"):
            scores = self.model(**inputs).logits[:, 0].float().tolist()
            result += [scores[row::count] for row in range(count)]
        return result

    def answers(self, questions: list[Question]) -> list[Answer]:
        """Generate, and stop only where the saved model does."""
        stops = self.model.generation_config.eos_token_id
        given: Any = self.args.generation_kwargs
        self.args.generation_kwargs = {"eos_token_id": stops} | (given or {})
        try:
            return generate_answers(transformers.Trainer(self.model, self.args), self.renderer, questions)
        finally:
            self.args.generation_kwargs = given
