"""The training loops of Lightning, accelerate and diffusers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from probes.values import digests, filled, numbers, report_values


def network():
    return filled(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)))


def batches(**options):
    return DataLoader(TensorDataset(numbers(16, 4), torch.arange(16) % 3), 4, **options)


def probe_lightning():
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger

    class Classifier(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.layers = network()

        def forward(self, batch):
            return self.layers(batch[0])

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self(batch), batch[1]), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("held_out", F.cross_entropy(self(batch), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, 0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(epochs, **options):
        saving = ModelCheckpoint("saved", monitor="held_out", save_last=True)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            callbacks=[saving, EarlyStopping("held_out"), LearningRateMonitor()],
            logger=TensorBoardLogger("logs"),
            gradient_clip_val=1,
            accumulate_grad_batches=2,
            log_every_n_steps=1,
        )
        loader = batches(num_workers=1, persistent_workers=True)
        trainer.fit(Classifier(0.1), loader, batches(), **options)
        return trainer

    fit(1)
    trainer = fit(3, ckpt_path="saved/last.ckpt")
    best = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    yield "steps", trainer.global_step
    yield "metrics", dict(trainer.callback_metrics)
    yield "predictions", trainer.predict(best, batches())


def probe_accelerate():
    from accelerate import Accelerator

    def prepared():
        accelerator, model = Accelerator(gradient_accumulation_steps=2), network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
        return accelerator, *accelerator.prepare(model, optimizer, schedule, batches(num_workers=1))

    def epoch(accelerator, model, optimizer, schedule, loader):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            yield accelerator.gather_for_metrics(loss).item()

    yield "losses", list(epoch(*(first := prepared())))
    first[0].save_state("state")
    drawn = torch.rand(()).item()
    accelerator, *parts, loader = prepared()
    accelerator.load_state("state")
    yield "random state is restored", drawn == torch.rand(()).item()
    yield "resumed", list(epoch(accelerator, *parts, accelerator.skip_first_batches(loader, 2)))


def full_diffusers():
    import diffusers

    model = diffusers.UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    filled(model).save_pretrained("unet")
    yield "saved", digests("unet")
    model = diffusers.UNet2DModel.from_pretrained("unet").train()
    scheduler, average = diffusers.DDPMScheduler(), diffusers.EMAModel(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    clean, noise, times = numbers(2, 3, 8, 8), numbers(2, 3, 8, 8, seed=1), torch.tensor([9, 500])
    for step in range(2):
        loss = F.mse_loss(model(scheduler.add_noise(clean, noise, times), times).sample, noise)
        loss.backward()
        yield f"step {step}", [loss, nn.utils.clip_grad_norm_(model.parameters(), 1)]
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
    average.copy_to(model.parameters())
    for name in ("DDIM", "EulerDiscrete", "DPMSolverMultistep", "UniPCMultistep", "PNDM"):
        solver, x = getattr(diffusers, f"{name}Scheduler")(beta_end=0.002), noise
        solver.set_timesteps(4)
        for time in solver.timesteps:
            with torch.no_grad():
                x = solver.step(model(solver.scale_model_input(x, time), time).sample, time, x)[0]
        yield name, x
    diffusers.DDPMPipeline(model, scheduler).save_pretrained("pipeline")
    draw = diffusers.DiffusionPipeline.from_pretrained("pipeline")
    images = [draw(2, torch.manual_seed(0), num_inference_steps=3).images for _ in range(2)]
    yield "drawn", [images[0][0].size, images[0] == images[1]]


if __name__ == "__main__":
    report_values(globals())
