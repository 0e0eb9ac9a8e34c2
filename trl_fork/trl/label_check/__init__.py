"""Show and check the labels that `SFTTrainer` really trains on."""

from .report import Finding, LabelCheckError, LabelReport


__all__ = ["Finding", "LabelCheckError", "LabelReport"]
