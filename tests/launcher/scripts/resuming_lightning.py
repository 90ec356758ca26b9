"""Its first step has the best score. Rank 1 is killed once, after three steps."""

import os
import signal
import time

import lightning
import line_data
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from with_lightning import Line

LAST = "kept/last.ckpt"


class KilledOnce(Line):
    def training_step(self, batch):
        is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_attempt and self.global_step == 3 and self.global_rank == 1:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        self.log("score", float(self.global_step))
        return super().training_step(batch)


points = torch.utils.data.TensorDataset(*map(torch.from_numpy, line_data.points()))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=2,
    max_epochs=6,
    logger=False,
    callbacks=[ModelCheckpoint("kept", monitor="score"), ModelCheckpoint("kept", "last")],
)
loader = torch.utils.data.DataLoader(points, batch_size=32)
trainer.fit(KilledOnce(), loader, ckpt_path=LAST if os.path.exists(LAST) else None)
torch.distributed.destroy_process_group()
