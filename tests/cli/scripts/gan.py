"""A GAN in an older style, with two wrapped models and typed tensors."""

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable

cuda = torch.cuda.is_available()
Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
random = np.random.default_rng(0)
torch.manual_seed(0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.ConvTranspose2d(4, 8, 4), nn.ReLU(True), nn.ConvTranspose2d(8, 1, 4, 2, 1))

    def forward(self, noise):
        return self.main(noise).tanh()


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(8, 1, 4), nn.Sigmoid())

    def forward(self, image):
        return self.main(image).view(-1, 1)


generator, discriminator, criterion = Generator(), Discriminator(), nn.BCELoss()
if cuda:
    generator = nn.DataParallel(generator.cuda(), list(range(torch.cuda.device_count())))
    discriminator = nn.DataParallel(discriminator).cuda()
optimizer_g = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(discriminator.parameters(), 2e-3, betas=(0.5, 0.999))

for _ in range(4):
    real = Variable(torch.rand(8, 1, 8, 8).type(Tensor))
    valid, invalid = Tensor(8, 1).fill_(1.0), torch.full((8, 1), 0.0, device=real.device)
    fake = generator(Tensor(random.normal(size=(8, 4, 1, 1))))

    discriminator.zero_grad()
    loss_d = criterion(discriminator(real), valid) + criterion(discriminator(fake.detach()), invalid)
    loss_d.backward()
    optimizer_d.step()

    generator.zero_grad()
    loss_g = criterion(discriminator(fake), valid)
    loss_g.backward()
    optimizer_g.step()
    print(f"loss {loss_d.item():.6f}\nloss {loss_g.item():.6f}")
