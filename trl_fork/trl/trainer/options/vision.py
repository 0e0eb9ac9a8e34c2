"""What images and videos cost, and whether the vision tower is trained."""

from dataclasses import dataclass, field

from ..base_config import _BaseConfig


@dataclass
class VisionOptions(_BaseConfig):
    max_pixels: int | None = field(
        default=None,
        metadata={
            "help": "Largest number of pixels in an image or a video frame after resizing. It is set on the "
            "processor, and so is saved with the model. Supported for the Qwen-VL, Idefics3 and SmolVLM "
            "families."
        },
    )
    video_fps: float | None = field(
        default=None,
        metadata={
            "help": "Frames per second to sample from video files. If `None`, the processor's own setting applies."
        },
    )
    freeze_vision_tower: bool = field(
        default=False,
        metadata={
            "help": "Whether to keep the vision encoder of a vision-language model fixed. A `peft_config` then adds "
            "no adapter to it."
        },
    )
