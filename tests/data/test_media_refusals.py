"""Media, and options for them, that cannot be trained on as they were meant are refused with the cause."""

import pytest
import transformers
from datasets import Dataset

from tests.support.tiny_checkpoints import IMAGE, arguments, assistant, checkpoint, image, load, user
from tests.support.tiny_families import family_checkpoint, load_family
from tests.support.trainers import build
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
from trl.trainer.kto_trainer import DataCollatorForVisionUnpairedPreference
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling


PAIR = {"prompt": user("?"), "chosen": assistant("cat"), "rejected": assistant("a dog")}
FRAMES = [image(seed=seed) for seed in range(4)]


def clip(**timing):
    return {"prompt": user([{"type": "video", "video": FRAMES, **timing}])}


def collate(row, processor=None, **kwargs):
    return DataCollatorForVisionPreference(processor or load("qwen2_vl")[1], **kwargs)([PAIR | row])


def trainer_for(model, **kwargs):
    return build("dpo", Dataset.from_list([PAIR | {"image": image()}]), model, **kwargs)


FAULTS = {
    "this is not an image": {"image": 7},
    "it has no `rejected`": {"image": image(), "rejected": None},
    "both `image` and `images`": {"image": image(), "images": [image()]},
    "2 image placeholder": {"prompt": "<image><image>?", "chosen": "cat", "rejected": "dog", "image": image()},
    "but 2 of `<.image_pad.>`": {"prompt": user(f"What is {IMAGE}?"), "image": image()},
    "frames of different sizes": {"video": [image(), image(84, 56)]},
    "leave no frame": clip(video_start=10),
    "the `fps` -1": clip(fps=-1),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_row_with_unusable_media(cause):
    with pytest.raises(ValueError, match=cause):
        collate(FAULTS[cause])


@pytest.mark.parametrize("options", [{"max_length": 8}, {"max_length": 100, "truncation_mode": "keep_end"}])
def test_a_collator_does_not_cut_an_image(options):
    with pytest.raises(ValueError, match="could cut"):
        collate({"image": image()}, **options)


def test_a_video_file_without_pyav(monkeypatch):
    monkeypatch.setattr("trl.fork.data.media.video.is_av_available", lambda: False)
    with pytest.raises(ImportError, match="pip install av"):
        collate({"video": "clip.mp4"})


@pytest.mark.parametrize(
    "row, options, cause",
    [
        ({"messages": user("?") + assistant("cat")}, {"completion_only_loss": True}, "language modeling datasets"),
        ({"prompt": user("?"), "completion": None}, {}, "it has no answer"),
    ],
)
def test_an_sft_row_with_no_completion(row, options, cause):
    with pytest.raises(ValueError, match=cause):
        DataCollatorForVisionLanguageModeling(load("qwen2_vl")[1], **options)([row | {"image": image()}])


@pytest.mark.parametrize("video", [{"video": FRAMES}, {"prompt": user([{"type": "video", "video": "clip.mp4"}])}])
def test_a_video_in_kto(video):
    row = {"prompt": user("?"), "completion": assistant("cat"), "label": True, "image": None, "video": None}
    dataset = Dataset.from_list([row, row | video], on_mixed_types="use_json")
    with pytest.raises(ValueError, match="Row 1 of the train dataset .*KTO reads no video"):
        KTOTrainer(checkpoint("qwen2_vl"), args=KTOConfig(**arguments()), train_dataset=dataset)
    with pytest.raises(ValueError, match="default collator of KTO does not read"):
        DataCollatorForVisionUnpairedPreference(load("qwen2_vl")[1])([row | video])


@pytest.mark.parametrize(
    "family, row, cause",
    [
        ("gemma3", {"video": FRAMES}, "takes none"),
        ("smolvlm", {"video": FRAMES, "image": image()}, "an image and a video in one row"),
    ],
)
def test_a_video_that_the_processor_cannot_take(family, row, cause):
    with pytest.raises(ValueError, match=cause):
        collate(row, load_family(family)[1])


def test_sft_stops_since_paligemma_sees_its_answers():
    dataset = Dataset.from_list([{"prompt": "What?", "completion": "cat", "images": [image()]}])
    with pytest.raises(ValueError, match="answer_visible.*`suffix`"):
        SFTTrainer(family_checkpoint("paligemma"), SFTConfig(**arguments()), train_dataset=dataset).train()


@pytest.mark.parametrize("option", ["max_pixels", "video_fps"])
def test_a_limit_of_zero(option):
    with pytest.raises(ValueError, match=f"`{option}` must be positive"):
        trainer_for(checkpoint("qwen2_vl"), **{option: 0})


def test_max_pixels_with_images_of_a_fixed_size():
    with pytest.raises(ValueError, match="`max_pixels` is not supported with Gemma3"):
        trainer_for(family_checkpoint("gemma3"), max_pixels=10_000)


def test_max_pixels_with_a_video_processor_that_has_no_cap(caplog):
    model, processor = load("qwen2_vl")
    processor.video_processor = transformers.Glm4vVideoProcessor()
    dataset = Dataset.from_list([PAIR | {"image": image()}])
    DPOTrainer(
        model, args=DPOConfig(**arguments(max_pixels=10_000)), train_dataset=dataset, processing_class=processor
    )
    assert "`max_pixels` only caps images" in caplog.text


def test_freezing_a_tower_that_has_adapters():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(load("qwen2_vl")[0], peft.LoraConfig(target_modules=["qkv", "q_proj"]))
    with pytest.raises(ValueError, match="has PEFT adapters in"):
        trainer_for(model, freeze_vision_tower=True)
