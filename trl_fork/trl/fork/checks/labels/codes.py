"""The findings: how serious each is, and what it does to training."""

from typing import NamedTuple


CODES = {
    "no_trained_tokens": ("error", "No token is trained, so the row teaches nothing."),
    "labels_misaligned": ("error", "The labels do not line up with the input, so the model learns the wrong tokens."),
    "label_out_of_range": ("error", "A token is not in the model's vocabulary."),
    "content_lost": ("error", "Some of what the row says never reaches the model."),
    "eos_not_trained": ("error", "The answer does not end in a trained stop token, so the model will not stop."),
    "prompt_trained": ("error", "The prompt is trained, although it was meant to be masked."),
    "padding_trained": ("error", "Padding is trained, so the model learns to write it."),
    "media_tokens_trained": ("error", "Image or video placeholders are trained, and they drown out the text."),
    "rows_dropped": ("warning", "The row is dropped before training."),
    "rows_skipped": ("warning", "The row cannot be trained, and `--skip_bad_rows` leaves it out."),
    "truncated": ("warning", "The row is cut short."),
    "answer_split": ("warning", "Packing cuts the row apart, so the rest of its answer is trained with no prompt."),
    "duplicate_special_token": ("warning", "A special token is doubled, which it will not be at inference."),
    "empty_completion": ("warning", "The answer is empty, so the model learns to say nothing."),
    "empty_prompt": ("warning", "The pair has no prompt, so its answers are compared with no question."),
    "identical_answers": ("warning", "The two answers are the same, so there is no preference to learn."),
    "reasoning_dropped": ("warning", "The reasoning of an earlier turn is left out, as it is at inference."),
    "others_trained": (
        "warning",
        "Turns that are not the assistant's are trained, so the model learns to make them up.",
    ),
    "context_differs": ("warning", "A turn is trained in a context that the model does not see at inference."),
    "column_ignored": ("warning", "A column that holds text never reaches the model."),
    "undesirable_trained": ("warning", "An answer that is labelled as bad is trained like a good one."),
    "flat_messages": ("warning", "Each message is trained as a text of its own, so the model learns no dialogue."),
    "prompt_repeated": ("warning", "The answer repeats its prompt, so the model learns to."),
    "no_answer": ("warning", "The conversation has no assistant turn, so the model learns to write prompts."),
    "marker_in_text": ("warning", "A message's text holds a turn marker, which becomes a real control token."),
    "prompt_has_answer": ("warning", "The prompt ends in an answer, so the model is asked for a second one."),
    "special_tokens_stripped": ("warning", "Reward functions get the text without its special tokens."),
    "media_missing": ("warning", "A placeholder has no image or video behind it."),
    "file_warning": ("warning", "Part of a file had to be guessed, respelt or left out."),
    "eval_in_train": ("warning", "Eval rows are trained on, so their scores are too good."),
    "target_unmatched": ("warning", "Some layers that were to get a LoRA have none."),
    "rate_too_low": ("warning", "A LoRA learns next to nothing at the default rate, which is for full fine-tuning."),
    "packing_leaks": ("warning", "Packed rows attend to each other."),
    "weights_not_moving": ("warning", "The weights do not move, so the run learns next to nothing."),
    "no_signal": ("warning", "No completion is preferred to another, so there is nothing to learn."),
    "chosen_falling": ("warning", "The preferred answers are becoming less likely too, whatever the loss shows."),
    "worse_than_best": ("warning", "The run ends on a clearly worse model than it had."),
    "reward_collapsed": ("warning", "The reward has fallen far below what the policy had reached."),
    "kl_runaway": ("warning", "The KL divergence from the reference has run away."),
    "answers_unfinished": ("warning", "The answers are cut off, and are scored as if they had ended."),
}


class Fault(NamedTuple):
    """`cause` continues the phrase "In row N,". The excerpt is `text`, or else the tokens around `position`."""

    code: str
    cause: str
    position: int = -1
    text: str | None = None
