"""The kinds of finding, and what each does to training. An error is known to be wrong. A warning may be a choice."""

from typing import NamedTuple


BAD = "rows_skipped"  # the row cannot be read or rendered, so there is no training on it in spite of that

ERRORS = {
    BAD: "The row cannot be trained.",
    "no_trained_tokens": "No token is trained, so the row teaches nothing.",
    "labels_misaligned": "The labels do not line up with the input, so the model learns the wrong tokens.",
    "label_out_of_range": "A token is not in the model's vocabulary.",
    "content_lost": "Some of what the row says never reaches the model.",
    "eos_not_trained": "The answer does not end in a trained stop token, so it does not teach the model to stop.",
    "prompt_trained": "The prompt is trained, although it was meant to be masked.",
    "padding_trained": "Padding is trained, so the model learns to write it.",
    "media_tokens_trained": "Image or video placeholders are trained, and they drown out the text.",
    "box_outside": "A box or a point lies outside the image that the model sees.",
    "too_long": "The row has more tokens than the model has positions.",
    "answer_split": "Packing cuts the row apart, so the rest of its answer is trained with no prompt.",
    "duplicate_special_token": "A special token is doubled, which it will not be at inference.",
    "others_trained": "Turns that are not the assistant's are scored as if it had written them.",
    "undesirable_trained": "An answer that is labelled as bad is trained like a good one.",
    "flat_messages": "Each message is trained as a text of its own, so the model learns no dialogue.",
    "no_answer": "The conversation has no assistant turn, so the model learns to write prompts.",
    "marker_in_text": "A message's text holds a turn marker, which becomes a real control token.",
    "prompt_has_answer": "The prompt ends in an answer, so the model is asked for a second one.",
    "answer_visible": "The model reads the answer that it is to predict.",
    "target_unmatched": "Some layers that were to get a LoRA have none.",
    "tokens_unlearnable": "The adapter cannot learn some of the tokens that are trained.",
    "packing_leaks": "Packed rows attend to each other.",
    "updates_rounded_away": "The weights are in half precision, which rounds most updates of this size away.",
}
WARNINGS = {
    "rows_dropped": "The row is dropped before training.",
    "truncated": "The row is cut short.",
    "empty_completion": "The answer is empty, so the model learns to say nothing.",
    "empty_prompt": "The pair has no prompt, so its answers are compared with no question.",
    "identical_answers": "The two answers are the same, so there is no preference to learn.",
    "reasoning_dropped": "The reasoning of an earlier turn is left out, as it is at inference.",
    "context_differs": "An answer is trained after other tokens than it follows at inference.",
    "column_ignored": "A column never reaches the model.",
    "prompt_repeated": "The answer repeats its prompt, so the model learns to.",
    "image_enlarged": "A small image is blown up into many tiles, which cost time and show nothing more.",
    "unknown_role": "A turn has a role that we do not know, so it is not taken for the assistant's.",
    "unknown_tool": "A function is called that the model is not shown.",
    "media_missing": "A placeholder has no image or video behind it, so it is trained as text.",
    "file_warning": "Part of a file had to be guessed or left out.",
    "eval_in_train": "Eval rows are trained on, so their scores are too good.",
    "weights_not_moving": "The weights do not move, so the run learns next to nothing.",
    "no_signal": "No completion is preferred to another, so there is nothing to learn.",
    "chosen_falling": "The preferred answers are becoming less likely too, whatever the loss shows.",
    "worse_than_best": "The run ends on a clearly worse model than it had.",
    "reward_collapsed": "The reward has fallen far below what the policy had reached.",
    "kl_runaway": "The KL divergence from the reference has run away.",
    "answers_unfinished": "The answers are cut off, and are scored as if they had ended.",
}
EFFECTS = ERRORS | WARNINGS


class Fault(NamedTuple):
    """
    One thing that is wrong with a row, a dataset or a run.

    Args:
        cause (`str`):
            The cause and the remedy. For a row, it follows the row's name and a colon.
        excerpt (`str`):
            The text around the fault.
        is_certain (`bool`, *optional*):
            Whether it is an error. By default, its code says.
        lost (`int`):
            The number of tokens that are cut off or dropped.
    """

    code: str
    cause: str
    excerpt: str = ""
    is_certain: bool | None = None
    lost: int = 0

    @property
    def severity(self) -> str:
        is_error = self.code in ERRORS if self.is_certain is None else self.is_certain
        return "error" if is_error else "warning"
