import lightning
import line_data
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1, bias=False)

    def training_step(self, batch):
        return (self.line(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


if __name__ == "__main__":
    points = torch.utils.data.TensorDataset(*map(torch.from_numpy, line_data.points()))
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", num_nodes=2, max_epochs=40, default_root_dir="runs"
    )
    model = Line()
    trainer.fit(model, torch.utils.data.DataLoader(points, batch_size=32))
    assert trainer.global_step == 40, "each rank has read all the points"
    print(f"\nslope {model.line.weight.item():.2f}")
    torch.distributed.destroy_process_group()
