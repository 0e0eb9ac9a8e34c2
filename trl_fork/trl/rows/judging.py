"""What screening looks for in a row. Of an image, only the header is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..media import ROW_INDEX, image_size, naming_row
from ..media.lengths import ImageLengths
from .batching import needed_length, process
from .collating import encode_row
from .encoding import Encoded, Encoder
from .screening import Verdict, no_room
from .turns import is_masked


_IDENTICAL = (
    "are identical pairs: they have the same chosen and rejected answer, at least within `max_length`, and so no "
    "preference to learn. Remove such rows, or raise `max_length` if the answers differ later."
)
_OTHERS_SCORED = (
    "have tool results or user turns inside an answer, which are scored as if the model had written them. Set "
    "`assistant_only_loss=True` to leave them out."
)
_STRAY_TAG = (
    "mention `<image>`, `<video>` or the model's placeholder, but have no image or video, so that is trained as text. "
    "Add the media if they are missing."
)


def _scores_others(answers: list[Any]) -> bool:
    turns = (turn for answer in answers if isinstance(answer, list) for turn in answer)
    return any(turn["role"] != "assistant" and not is_masked(turn) for turn in turns)


@dataclass
class Judge:
    """
    Args:
        task (`str`):
            `"sft"`, `"dpo"` or `"reward"`.
        encoder (`Encoder`):
            The encoder that the collator uses.
        limit (`int`, *optional*):
            The length at which the end of a sequence is cut off.
        name (`str`):
            The name of the dataset.
        text_field (`str`):
            The column of running text, in SFT.
        is_lenient (`bool`):
            Whether a row that cannot be encoded is kept, because the user's collator may know better.
    """

    task: str
    encoder: Encoder
    limit: int | None
    name: str
    text_field: str = "text"
    is_lenient: bool = False

    @cached_property
    def _image_lengths(self) -> ImageLengths:
        return ImageLengths(self.encoder.processing_class)

    def _pair(self, length: int, answers: list[Any], turns: list[Any], media_length: int = 0) -> Verdict:
        room = None if self.limit is None else self.limit - length
        if self.limit is not None and length >= self.limit:
            return Verdict(no_room(length, self.limit, media_length))
        notes = [_IDENTICAL] if list(answers[0][:room]) == list(answers[1][:room]) else []
        if not self.encoder.assistant_only and _scores_others(turns):
            notes.append(_OTHERS_SCORED)
        return Verdict(notes=notes)

    def tokenized(self, row: Mapping[str, Any], index: int) -> Verdict:
        """Judge a pair that was tokenized ahead."""
        answers = [row["chosen_ids"], row["rejected_ids"]]
        if self.task == "dpo":
            return self._pair(len(row["prompt_ids"]), answers, [row.get("chosen"), row.get("rejected")])
        length = max(map(len, answers))
        if self.limit is not None and length > self.limit:
            return Verdict(
                f"has {length:,} tokens, and a reward model reads whole rows of up to max_length={self.limit}. Raise "
                "`max_length`, set it to `None`, or shorten the rows."
            )
        return self._pair(0, answers, [])

    def _media_length(self, encoded: Encoded) -> int:
        """The number of tokens that a row gains when the processor expands its placeholders."""
        media, length = encoded.example.media, len(encoded.sequences[0].ids)
        if media.videos:
            inputs, _ = process(self.encoder, [encoded], [media.decode(self.encoder.processing_class)])
            return len(inputs[0]["input_ids"]) - length
        sizes = [image_size(source) for source in media.images]
        if self.limit is None or not hasattr(self.encoder.processing_class, "image_token"):
            return 0
        return sum(self._image_lengths(size, (self.limit - length) // len(sizes)) for size in sizes)

    def _encoded(self, row: Mapping[str, Any]) -> Verdict:
        encoded = encode_row(row, self.encoder, self.task, self.text_field)
        example, first = encoded.example, encoded.sequences[0]
        gained = self._media_length(encoded)
        if self.task == "dpo":
            answers = [sequence.ids[encoded.prompt_length :] for sequence in encoded.sequences]
            verdict = self._pair(encoded.prompt_length + gained, answers, example.answers, gained)
        else:
            needed = needed_length(first.ids, first.trained, self.encoder.media_ids) + gained
            is_too_long = self.limit is not None and needed > self.limit
            verdict = Verdict(no_room(needed - 1, self.limit or 0, gained) if is_too_long else None)
        tags = ["<image>", "<video>", *self.encoder.tokenizer.convert_ids_to_tokens(self.encoder.media_ids)]
        if not example.media and any(tag in first.text for tag in tags):
            verdict.notes.append(_STRAY_TAG)
        return verdict

    def raw(self, row: Mapping[str, Any], index: int) -> Verdict:
        """Judge a row that the collator will encode."""
        try:
            with naming_row(row.get(ROW_INDEX, index), self.name):
                return self._encoded(row)
        except ValueError:
            if self.is_lenient:
                return Verdict()
            raise
