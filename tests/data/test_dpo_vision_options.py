import pytest
from datasets import Dataset
from transformers import AutoProcessor

from tests.support.tiny_checkpoints import IMAGE, VISION_MODELS, arguments, assistant, checkpoint, image, user
from trl import DPOConfig, DPOTrainer, TrlParser


ROW = {"prompt": user("?"), "chosen": assistant("cat"), "rejected": assistant("a dog")}
DATASET = Dataset.from_list([ROW | {"images": [image(448, 224)]}])


def test_the_cap_reaches_batches_and_the_checkpoint(tmp_path):
    command = ["--output_dir", str(tmp_path), "--use_cpu", "--report_to", "none", "--max_pixels", str(112 * 56)]
    (args,) = TrlParser(DPOConfig).parse_args_and_config(command)
    trainer = DPOTrainer(checkpoint("qwen2_vl"), args=args, train_dataset=DATASET)
    assert next(iter(trainer.get_train_dataloader()))["image_grid_thw"].tolist() == [[1, 4, 8]] * 2
    trainer.save_model()
    saved = AutoProcessor.from_pretrained(tmp_path)
    assert saved(text=[IMAGE], images=[image(448, 224)])["image_grid_thw"].tolist() == [[1, 4, 8]]


def test_video_fps_samples_a_file(tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=8)
        stream.width = stream.height = 112
        for seed in range(24):
            container.mux(stream.encode(av.VideoFrame.from_image(image(112, 112, seed))))
        container.mux(stream.encode())
    dataset = Dataset.from_list([ROW | {"videos": [str(tmp_path / "clip.mp4")]}])
    args = DPOConfig(**arguments(video_fps=2, max_pixels=56 * 56))
    batch = next(iter(DPOTrainer(checkpoint("qwen2_vl"), args=args, train_dataset=dataset).get_train_dataloader()))
    assert batch["video_grid_thw"].tolist() == [[3, 4, 4]] * 2  # 3 seconds give 6 frames, in pairs


@pytest.mark.parametrize("model_type", VISION_MODELS)
@pytest.mark.parametrize("lora", [False, True])
def test_a_frozen_tower_does_not_move(model_type, lora):
    peft_config = pytest.importorskip("peft").LoraConfig(target_modules="all-linear") if lora else None
    args = DPOConfig(**arguments(freeze_vision_tower=True, max_steps=2, learning_rate=1e-2))
    trainer = DPOTrainer(checkpoint(model_type), args=args, train_dataset=DATASET, peft_config=peft_config)
    before = {name: value.clone() for name, value in trainer.model.named_parameters()}
    trainer.evaluate(DATASET)
    trainer.train()
    moved = [name for name, value in trainer.model.named_parameters() if not value.equal(before[name])]
    assert moved and not any("visual" in name for name in moved)


@pytest.mark.parametrize(
    "model_type, option",
    [("llama", {"freeze_vision_tower": True}), ("llama", {"max_pixels": 9999}), ("qwen2_vl", {"max_pixels": 10})],
)
def test_options_that_cannot_work_are_refused(model_type, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        DPOTrainer(
            checkpoint(model_type), args=DPOConfig(**arguments(**option)), train_dataset=Dataset.from_list([ROW])
        )
