"""run_trainer.py on two ranks that divide the cores. They meet through a file, and talk on loopback."""

import os
import sys
from pathlib import Path

RANKS = 2

if __name__ == "__main__":
    rank = int(os.fork() == 0)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    import torch.distributed
    from run_trainer import main

    threads = max(1, torch.get_num_threads() // RANKS)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    torch.distributed.init_process_group("gloo", Path("ranks").absolute().as_uri(), rank=rank, world_size=RANKS)
    main(RANKS)
