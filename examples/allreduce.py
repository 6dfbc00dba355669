#!/usr/bin/env python3
"""An all-reduce with no launcher of its own: `--gang` sets the variables that torch.distributed reads.

strew submit --files examples/allreduce.py --executors 4 --gang -- python3 allreduce.py
"""

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")
total = torch.tensor([distributed.get_rank() + 1])
distributed.all_reduce(total)
print(f"the sum is {total.item()}")
distributed.destroy_process_group()
