import json

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]


@pytest.mark.parametrize(
    "trainer, config, row",
    [(DistillationTrainer, DistillationConfig, {"prompt": CHAT[:1]}), (GKDTrainer, GKDConfig, {"messages": CHAT})],
)
def test_a_teacher_whose_ids_mean_other_tokens(tmp_path, trainer, config, row):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(tmp_path)

    def build():
        args = config(str(tmp_path / "out"), bf16=False, report_to="none")
        trainer(MODEL, str(tmp_path), args=args, train_dataset=Dataset.from_list([row]), processing_class=tokenizer)

    build()
    saved = json.loads((tmp_path / "tokenizer.json").read_bytes())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="is 'a' for the student and 'b' for the teacher"):
        build()
