import pytest

from trl import extract_prompt


QUESTION, ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize(
    "prompt, chosen, rejected",
    [
        ("It is", "", " not"),
        ("It is", " not", ""),
        ("", "Yes ", "No"),
        ("It is", " blue", " green"),
        ([QUESTION], [ANSWER], [ANSWER, QUESTION, ANSWER]),
    ],
)
def test_the_prompt_is_all_that_both_share(prompt, chosen, rejected):
    result = extract_prompt({"chosen": prompt + chosen, "rejected": prompt + rejected})
    assert result == {"prompt": prompt, "chosen": chosen, "rejected": rejected}
