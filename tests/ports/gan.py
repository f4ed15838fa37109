"""A convolutional GAN on 16x16 images."""

import numpy as np
import torch
import torch.nn as nn
import torch.optim as optim
import torch.utils.data

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
LATENT = 12


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(LATENT, 16, 4, 1, 0, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(True),
            nn.ConvTranspose2d(16, 8, 4, 2, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.ConvTranspose2d(8, 1, 4, 2, 1, bias=False),
            nn.Tanh(),
        )

    def forward(self, noise):
        return self.main(noise.view(*noise.shape, 1, 1))


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(1, 8, 4, 2, 1, bias=False),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(8, 16, 4, 2, 1, bias=False),
            nn.BatchNorm2d(16),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(16, 1, 4, 1, 0, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, images):
        return self.main(images).view(-1, 1).squeeze(1)


def weights_init(m):
    name = m.__class__.__name__
    if name.find("Conv") != -1:
        nn.init.normal_(m.weight.data, 0.0, 0.02)
    elif name.find("BatchNorm") != -1:
        m.weight.data.normal_(1.0, 0.02)
        m.bias.data.fill_(0)


def build():
    nets = nn.ModuleDict({"generator": Generator(), "discriminator": Discriminator()})
    return nets.apply(weights_init).double().to(device)


def train_step(generator, discriminator, optimizer_g, optimizer_d, criterion, real, noise):
    discriminator.zero_grad()
    label = torch.full((real.size(0),), 1.0, dtype=real.dtype, device=device)
    loss_real = criterion(discriminator(real), label)
    loss_real.backward()
    fake = generator(noise)
    label.fill_(0.0)
    loss_fake = criterion(discriminator(fake.detach()), label)
    loss_fake.backward()
    optimizer_d.step()

    generator.zero_grad()
    label.fill_(1.0)
    output = discriminator(fake)
    loss_g = criterion(output, label)
    loss_g.backward()
    optimizer_g.step()
    return loss_real + loss_fake, loss_g, output.mean()


def train(nets):
    rng = np.random.default_rng(0)
    images = torch.tensor(np.tanh(rng.normal(size=(30, 1, 16, 16)).cumsum(-1)))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images), batch_size=6)
    generator, discriminator = nets["generator"], nets["discriminator"]
    criterion = nn.BCELoss()
    optimizers = [optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in nets.values()]
    schedulers = [optim.lr_scheduler.LambdaLR(o, lambda step: 1 - step / 10) for o in optimizers]

    for i, data in enumerate(loader, 0):
        real = data[0].to(device)
        noise = torch.from_numpy(rng.normal(size=(len(real), LATENT))).to(device)
        loss_d, loss_g, fooled = train_step(
            generator, discriminator, *optimizers, criterion, real, noise
        )
        for scheduler in schedulers:
            scheduler.step()
        print(f"[{i}/{len(loader)}] D {loss_d.item():.4f} G {loss_g.item():.4f} {fooled:.4f}")

    generator.eval()
    with torch.no_grad():
        return generator(noise).detach().cpu()


if __name__ == "__main__":
    train(build())
