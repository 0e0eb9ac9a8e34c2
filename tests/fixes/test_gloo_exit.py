import os
import subprocess
import sys

import pytest
import torch.distributed as dist

import trl.scripts.utils  # noqa: F401, as every script does


GROUPS = []  # a reference that lasts until the exit keeps gloo's threads alive


@pytest.mark.skipif(sys.platform != "linux", reason="It forks")
def test_a_script_that_ends_with_a_collective_exits_cleanly(tmp_path):
    environment = os.environ | {"RANK": "0", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=600)


def gather_and_exit(file, rank):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    sys.setswitchinterval(5)  # so that gloo's thread is often still waiting for the GIL
    GROUPS.append(dist.group.WORLD)
    dist.all_gather_object([None, None], [rank] * 50)
    dist.destroy_process_group()
    sys.exit(0)


if __name__ == "__main__":
    for attempt in range(40):
        for rank in range(2):
            if os.fork() == 0:
                gather_and_exit(f"{sys.argv[1]}/{attempt}", rank)
        codes = [os.wait()[1] for _ in range(2)]
        assert codes == [0, 0], f"Attempt {attempt} ended with {codes}"
