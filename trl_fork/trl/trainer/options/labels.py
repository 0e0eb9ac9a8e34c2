"""Which checks run, and which of their findings are accepted."""

from dataclasses import dataclass, field

from ..base_config import _BaseConfig


@dataclass
class CheckOptions(_BaseConfig):
    check_dataset_labels: bool | None = field(
        default=None,
        metadata={
            "help": "If `None`, a sample of the train and eval datasets is checked before training, and each finding "
            "is a warning. If `True`, every row is checked, the report is printed, and errors stop the run. "
            "If `False`, nothing is checked."
        },
    )
    accept_label_findings: list[str] | None = field(
        default=None,
        metadata={
            "help": "Codes of findings, such as `'eos_not_trained'`, that neither stop training nor are warned of."
        },
    )
    check_labels_max_rows: int | None = field(
        default=None,
        metadata={
            "help": "Number of rows that the label check reads. If `None`, the full check reads every row, but "
            "10,000 of a stream and 200 of a dataset with images."
        },
    )

    def __post_init__(self) -> None:
        from ...label_check.codes import CODES

        if isinstance(self.accept_label_findings, str):
            self.accept_label_findings = [self.accept_label_findings]
        if unknown := [code for code in self.accept_label_findings or () if code not in CODES]:
            raise ValueError(f"Unknown codes in `accept_label_findings`: {unknown}. The codes are {list(CODES)}.")
        if self.check_labels_max_rows is not None and self.check_labels_max_rows < 1:
            raise ValueError(f"`check_labels_max_rows` must be at least 1, got {self.check_labels_max_rows}.")
        super().__post_init__()
