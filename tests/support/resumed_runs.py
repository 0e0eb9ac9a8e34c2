from datasets import Dataset


def rows_for(name, count=7):
    answers = {"sft": {"completion": " yes"}, "grpo": {}, "rloo": {}}.get(name, {"chosen": " yes", "rejected": " no"})
    return Dataset.from_list([{"prompt": f"Row {number}"} | answers for number in range(count)])
