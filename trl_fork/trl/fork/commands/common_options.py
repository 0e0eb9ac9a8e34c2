"""The opening of a command's `--help`."""

from argparse import ArgumentParser


_LAUNCH = {
    "--config FILE": "Any of the options, in YAML. Flags win over it.",
    "--nproc_per_node N": "The number of processes. By default, one for each GPU.",
    "--accelerate_config NAME": "Launch with accelerate: zero2, zero3, fsdp2, multi_gpu or a file.",
}
_COMMON = {
    "--model_name_or_path PATH": "A model or an adapter: a folder, or an id on the Hub.",
    "--dataset_name NAME": "Files (JSONL, CSV, Parquet and others), or an id on the Hub.",
    "--dataset_columns JSON": 'Which column is which: {"question": "text", "answer": "category"}.',
    "--prompt_template TEXT": "Make the question of columns: 'Translate: {english}'. Likewise --answer_template.",
    "--system_prompt TEXT": "The system prompt, or a file that holds it.",
    "--image_root DIR": "Where relative paths of images start.",
    "--max_pixels N": "Scale images down to this, which decides what they cost.",
    "--freeze_vision_tower": "Train only the language model, so that each image is computed once.",
    "--max_rows N": "Take a seeded sample of the rows.",
    "--test_split_size SIZE": "Hold out this share or number of rows, to evaluate on.",
    "--output_dir DIR": "Where the model and its checkpoints go.",
    "--reward_funcs NAME": "file.py:function, or a metric such as exact_match.",
    "--use_peft": "Train a LoRA, and not all the weights.",
    "--lora_r N": "Its rank.",
    "--lora_target_modules NAME": "Its layers. `all-linear` learns best.",
    "--load_in_4bit": "Quantize the base, for QLoRA.",
    "--dtype TYPE": "That of the weights. The default is float32; bfloat16 halves their memory.",
    "--bf16 false": "Compute without bf16, as most CPUs must.",
    "--learning_rate RATE": "By default, a LoRA gets ten times the rate for all weights.",
    "--num_train_epochs N": "Or --max_steps.",
    "--per_device_train_batch_size N": "Rows in a micro-batch.",
    "--gradient_accumulation_steps N": "Micro-batches in a step.",
    "--max_length N": "Cut rows to this many tokens. By default, nothing is cut.",
    "--max_completion_length N": "The most tokens to generate.",
    "--max_tokens_per_pass auto": "Compute shared prefixes once, in passes that fit in memory.",
    "--resume_from_checkpoint": "Go on from the last checkpoint in --output_dir.",
}


def opening(parser: ArgumentParser) -> str:
    own = {flag: text for flag, text in _COMMON.items() if flag.split()[0] in parser._option_string_actions}
    lines = [f"  {flag:33} {text}" for flag, text in (own | _LAUNCH).items()]
    return "\n".join([f"usage: {parser.prog} [options]", "", "Most runs need only these:", *lines, "", "All the "])
