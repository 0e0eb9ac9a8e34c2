"""Decode a video, and tell the processor when each of its frames is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.utils import is_av_available
from transformers.video_utils import VideoMetadata, make_batched_metadata

from .loading import load_image, location_of, naming_source


# The rate at which the Qwen-VL family samples, and so the one that its tools assume of frames that were cut out
DEFAULT_FPS = 2.0


@dataclass
class Clip:
    """
    A video with the timing that its part of a message gives it.

    Args:
        source:
            A file, or frames.
        fps (`float`, *optional*):
            The rate at which to sample a file, or at which the frames were sampled.
        start, end (`float`):
            The stretch to keep, in seconds.
    """

    source: Any
    fps: float | None = None
    start: float = 0.0
    end: float = math.inf

    def frame_range(self, count: int, fps: float) -> range:
        first = max(math.ceil(self.start * fps), 0)
        last = math.floor(min(self.end * fps, count - 1))
        if first > last:
            raise ValueError(
                f"its video lasts {count / fps:.3g} seconds, so `video_start` and `video_end` leave no frame of it. "
                "Correct them."
            )
        return range(first, last + 1)


def _from_frames(clip: Clip, video_processor: Any) -> tuple[Any, VideoMetadata]:
    frames = clip.source
    if isinstance(frames, list | tuple):
        images = [load_image(frame) for frame in frames]
        arrays = [np.asarray(image.convert("RGB") if hasattr(image, "convert") else image) for image in images]
        if len({array.shape for array in arrays}) != 1:
            raise ValueError("its video has no frames, or frames of different sizes. Give them one size.")
        frames = np.stack(arrays)
    fps = clip.fps or video_processor.fps or DEFAULT_FPS
    kept = clip.frame_range(len(frames), fps)
    frames = frames[kept.start : kept.stop]
    metadata = make_batched_metadata([frames], None)[0]
    metadata.update({"fps": fps, "duration": len(kept) / fps, "frames_indices": list(kept)})
    return frames, metadata


def _sampled(clip: Clip, metadata: VideoMetadata, video_processor: Any) -> list[int]:
    """The frames that the processor would take of the clip at inference, counted from the clip's start."""
    # SmolVLM has both settings, and turns sampling on whenever it applies its chat template
    has_both = bool(video_processor.fps and video_processor.num_frames)
    if clip.fps is None and not video_processor.do_sample_frames and not has_both:
        return list(range(metadata.total_num_frames))
    return [int(index) for index in video_processor.sample_frames(metadata, fps=clip.fps)]


def _from_file(clip: Clip, video_processor: Any) -> tuple[np.ndarray, VideoMetadata]:
    if not is_av_available():
        raise ImportError("Reading a video file needs PyAV. Run `pip install av`, or give the video as its frames.")
    import av

    with naming_source("video", clip.source), av.open(location_of(clip.source)) as container:
        stream = container.streams.video[0]
        fps = float(stream.average_rate or stream.guessed_rate or 0)
        # WebM and Matroska do not store the number
        count = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
        duration = count / fps
    kept = clip.frame_range(count, fps)
    metadata = VideoMetadata(len(kept), fps, duration=duration * len(kept) / count, video_backend="pyav")
    indices = [kept[index] for index in _sampled(clip, metadata, video_processor)]

    frames: dict[int, np.ndarray] = {}
    wanted = set(indices)
    with naming_source("video", clip.source), av.open(location_of(clip.source)) as container:
        for index, frame in zip(range(indices[-1] + 1), container.decode(video=0), strict=False):
            if index in wanted:
                frames[index] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        # A trimmed file may count frames that it does not show
        indices = [index for index in indices if index in frames]
        video = np.stack([frames[index] for index in indices])
    metadata.update({"frames_indices": indices, "height": video.shape[1], "width": video.shape[2]})
    return video, metadata


def load_video(source: Any, video_processor: Any) -> tuple[Any, VideoMetadata]:
    """Decode a video. A file is sampled as `video_processor` samples it; given frames are all kept."""
    clip = source if isinstance(source, Clip) else Clip(source)
    if clip.fps is not None and clip.fps <= 0:
        raise ValueError(f"its video has the `fps` {clip.fps}. Give a positive number.")
    if isinstance(clip.source, list | tuple) or hasattr(clip.source, "shape"):
        return _from_frames(clip, video_processor)
    return _from_file(clip, video_processor)
