"""On `PYTHONPATH`, this makes the CPU stand in for a GPU in `trl` and in the processes that it launches."""

import os
import sys


if "--dataset_name" in sys.orig_argv:  # and not in the helpers that libraries start
    import transformers.training_args

    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if "LOCAL_RANK" in os.environ:
        import deepspeed
        from accelerate import DistributedType, PartialState

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
