"""An ordinary LightningModule on four CPU ranks: two tensor-parallel halves of two stages.

python examples/plain_module.py
torchrun --nproc-per-node 4 examples/plain_module.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import megapar


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Successor(L.LightningModule):
    """Learns that n is followed by n + 1."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 51)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def training_step(self, numbers: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(self.head(self.blocks(self.embedding(numbers))), numbers + 1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    strategy = megapar.MegatronStrategy(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        tp_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"},
    )
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", devices=4, max_epochs=5, gradient_clip_val=1.0
    )
    trainer.fit(Successor(), DataLoader(torch.arange(50), batch_size=16, shuffle=True))
    if trainer.is_global_zero:
        print(f"final loss: {trainer.callback_metrics['loss']:.4f}")
