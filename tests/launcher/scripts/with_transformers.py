import line_data
import torch
from transformers import Trainer, TrainingArguments


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1, bias=False)

    def forward(self, x, labels):
        return {"loss": (self.line(x) - labels).square().mean()}


options = TrainingArguments(
    "runs",
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=40,
    per_device_train_batch_size=32,
    optim="sgd",
    learning_rate=0.3,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_steps=10,
    save_total_limit=2,
)
points = [{"x": x, "labels": y} for x, y in zip(*line_data.points(), strict=True)]
model = Line()
result = Trainer(model, options, train_dataset=points).train()
assert result.global_step == 40, "each rank has read all the points"
print(f"slope {model.line.weight.item():.2f}")
torch.distributed.destroy_process_group()
