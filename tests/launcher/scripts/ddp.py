"""A plain script for torchrun, which resumes from the folder that it is given."""

import argparse
import os
import time
from pathlib import Path

import line_data
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path)
parser.add_argument("--pause", type=Path, help="after step 20, wait while this file exists")
args = parser.parse_args()

dist.init_process_group("gloo")
x, y = map(torch.from_numpy, line_data.half(dist.get_rank()))
line = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(line.weight)
first_step = 0
if args.output and (args.output / "last.pt").exists():
    first_step, weights = torch.load(args.output / "last.pt")
    line.load_state_dict(weights)
print("from step", first_step)
model = torch.nn.parallel.DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for step in range(first_step + 1, 41):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
    if args.output and step % 10 == 0 and os.environ["RANK"] == "0":
        torch.save((step, line.state_dict()), args.output / "last.pt")
    if args.pause and step == 20 and not first_step:
        args.pause.write_text(str(os.getpid()))
        while args.pause.exists():
            time.sleep(0.1)
print(f"slope {line.weight.item():.2f}")
dist.destroy_process_group()
