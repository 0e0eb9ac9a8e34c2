import pytest
import torch

from tests.support.tiny_checkpoints import EOS, IMAGE, VISION_MODELS, chat_prompt, image, load, text_logp, user


@pytest.mark.parametrize("model_type", ["llama", *VISION_MODELS])
def test_loads_and_generates(model_type):
    model, processor = load(model_type)
    text = processor.apply_chat_template(user("héllo 你好"), tokenize=False, add_generation_prompt=True)
    assert text == chat_prompt("héllo 你好")
    inputs = processor(text=[text], return_tensors="pt", add_special_tokens=False)
    assert processor.decode(inputs["input_ids"][0]) == text
    output = model.generate(**inputs, max_new_tokens=1, do_sample=False)
    assert output[0, -1] == model(**inputs).logits[0, -1].argmax()
    assert processor.decode([model.generation_config.eos_token_id]) == EOS


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_pixels_move_the_output(model_type):
    model, processor = load(model_type)
    first, second = (text_logp(model, processor, IMAGE, "a cat", images=[image(seed=seed)]) for seed in (0, 1))
    assert abs(first - second) > 0.05


def test_positions_move_the_output():
    model, _ = load()
    ids = torch.tensor([[10, 20, 30, 40]])
    moved = model(ids, attention_mask=torch.ones_like(ids), position_ids=torch.tensor([[0, 1, 2, 9]]))
    assert (model(ids).logits - moved.logits).abs().max() > 0.05
