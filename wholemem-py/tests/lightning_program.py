"""Trains the manual's Lightning model without a break, and then with one. Both must end alike."""

import sys
import warnings

import lightning as L
import torch
from recipe import Model, WholeJob

device, ranks = sys.argv[1], int(sys.argv[2])


class Stop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise InterruptedError


def fit(folder, seed, *callbacks):
    L.seed_everything(seed)
    model = Model()
    trainer = L.Trainer(
        accelerator=device,
        devices=ranks,
        max_epochs=4,
        callbacks=[WholeJob(folder), *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(1000), batch_size=100, shuffle=True))
    rows = model.embedding.table.gather(torch.arange(1000))
    return trainer.global_step, [rows.cpu(), *model.head.parameters()]


warnings.filterwarnings("error", message="state_dict holds")
steps, unbroken = fit("unbroken", 0)
try:
    fit("broken", 0, Stop())
except InterruptedError:
    print("stopped")
# On several ranks, Lightning's sampler shuffles by the seed itself.
resumed_steps, resumed = fit("broken", 1 if ranks == 1 else 0)
assert resumed_steps == steps
assert all(torch.equal(*pair) for pair in zip(unbroken, resumed, strict=True))
print("the same bits")
