"""Run a function in two CPU processes under a distributed engine. The processes fork from one that has the imports."""

import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch


TIMEOUT = 120  # seconds
os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.engines.cases", "deepspeed"])


def _deepspeed(stage, folder, extra):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    config = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    config |= {"gradient_clipping": "auto", "zero_allow_untested_optimizer": True} | extra
    config["zero_optimization"] = zero | extra.get("zero_optimization", {})
    path = Path(folder, f"deepspeed-{os.environ['RANK']}.json")
    path.write_text(json.dumps(config))
    os.environ |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(path)}
    os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = str(stage == 3).lower()
    return {"use_cpu": False, "ddp_backend": "gloo"}


def _fsdp(version):
    from accelerate import DistributedType, PartialState

    # accelerate turns FSDP on for accelerators only
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    config = {"version": version, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    return {
        "use_cpu": False,
        "fsdp": True,
        "fsdp_config": config | ({"sync_module_states": False} if version == 1 else {}),
    }


def _run(rank, environment, engine, extra, folder, function, kwargs):
    with open(Path(folder, f"{rank}.log"), "w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    os.environ |= environment | ({} if engine == "single" else {"RANK": str(rank), "LOCAL_RANK": str(rank)})
    torch.set_num_threads(1)
    try:
        import transformers

        transformers.training_args.is_torch_bf16_gpu_available = lambda: True
        if engine.startswith("zero"):
            options = _deepspeed(int(engine[-1]), folder, extra)
        else:
            options = _fsdp(int(engine[-1])) if engine.startswith("fsdp") else {"use_cpu": True}
        torch.save(function(options, **kwargs), Path(folder, f"{rank}.pt"))
    except BaseException:
        Path(folder, "error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


class RankError(Exception):
    """A process failed, or none finished in time."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(engine, function, deepspeed_config=None, **kwargs):
    """Call `function(training_arguments, **kwargs)` in each process, and return what the first returns."""
    size = 1 if engine == "single" else 2
    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    if size > 1:
        environment |= {
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
    with tempfile.TemporaryDirectory() as folder:
        arguments = (environment, engine, deepspeed_config or {}, folder, function, kwargs)
        ranks = [_CONTEXT.Process(target=_run, args=(rank, *arguments)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + TIMEOUT
        try:
            while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
                if time.monotonic() > deadline:
                    raise RankError(f"Not finished after {TIMEOUT} s:\n{Path(folder, '0.log').read_text()[-3000:]}")
                multiprocessing.connection.wait([rank.sentinel for rank in ranks if rank.is_alive()], 1)
            if any(rank.exitcode for rank in ranks):
                logs = [Path(folder, name) for name in ("error", "0.log", "1.log")]
                raise RankError(next(path.read_text()[-6000:] for path in logs if path.exists()))
        finally:
            for rank in ranks:
                rank.kill()
        return torch.load(Path(folder, "0.pt"), weights_only=False)
