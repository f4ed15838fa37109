"""A small U-Net that finds discs in noisy images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, Dataset

device = "cuda" if torch.cuda.is_available() else "cpu"


class Discs(Dataset):
    def __init__(self, count, size=18):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        rows, columns = np.mgrid[: self.size, : self.size]
        top, left = rng.uniform(4, self.size - 4, 2)
        mask = np.hypot(rows - top, columns - left) < 4
        image = mask + rng.normal(0, 0.5, mask.shape)
        return {
            "image": torch.as_tensor(image).unsqueeze(0).contiguous(),
            "mask": torch.as_tensor(mask).long(),
        }


class DoubleConv(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 3, padding="same"),
            nn.GroupNorm(2, out_channels),
            nn.SiLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.GroupNorm(2, out_channels),
            nn.SiLU(inplace=True),
        )


class Up(nn.Module):
    def __init__(self, in_channels, out_channels, bilinear):
        super().__init__()
        if bilinear:
            self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        else:
            self.up = nn.ConvTranspose2d(in_channels, in_channels, kernel_size=2, stride=2)
        self.conv = DoubleConv(in_channels + out_channels, out_channels)

    def forward(self, x, skip):
        x = self.up(x)
        dy, dx = skip.size()[2] - x.size()[2], skip.size()[3] - x.size()[3]
        x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
        return self.conv(torch.cat([skip, x], dim=1))


class UNet(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.downs = nn.ModuleList([DoubleConv(1, 8), DoubleConv(8, 16)])
        self.bottom = DoubleConv(16, 32)
        self.ups = nn.ModuleList([Up(32, 16, bilinear=False), Up(16, 8, bilinear=True)])
        self.head = nn.Conv2d(8, classes, kernel_size=1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, skip in zip(self.ups, reversed(skips)):
            x = up(x, skip)
        return self.head(x)


def dice_loss(logits, mask, eps=1e-6):
    predicted = F.softmax(logits, dim=1)
    wanted = F.one_hot(mask, logits.shape[1]).permute(0, 3, 1, 2).type_as(predicted)
    overlap = 2 * (predicted * wanted).sum(dim=(-1, -2))
    total = predicted.sum(dim=(-1, -2)) + wanted.sum(dim=(-1, -2))
    return 1 - ((overlap + eps) / (total + eps)).mean()


def build():
    return UNet().to(device=device, dtype=torch.float64).to(memory_format=torch.channels_last)


def train_step(model, optimizer, images, masks):
    logits = model(images)
    loss = F.cross_entropy(logits, masks)
    loss += dice_loss(logits, masks)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss, norm


def train(model):
    loader = DataLoader(Discs(22), batch_size=4, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    scheduler = CosineAnnealingLR(optimizer, T_max=len(loader), eta_min=1e-5)
    print(f"{sum(p.numel() for p in model.parameters() if p.requires_grad):,} parameters")

    for batch in loader:
        images = batch["image"].to(device=device, memory_format=torch.channels_last)
        loss, norm = train_step(model, optimizer, images, batch["mask"].to(device))
        scheduler.step()
        print(f"loss {loss:.4f}, norm {norm:.3f}, lr {optimizer.param_groups[0]['lr']:.6f}")

    model.eval()
    with torch.inference_mode():
        logits = model(images)
        print(f"accuracy {(logits.argmax(dim=1).cpu() == batch['mask']).float().mean():.3f}")
    return logits


if __name__ == "__main__":
    train(build())
