"""A convolutional classifier with batch norm, which returns log-probabilities."""

import torch
import torch.nn.functional as F
from plain import STEPS, autocast, options
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        )
        self.classifier = nn.Linear(16 * 3 * 3, 10)

    def forward(self, images):
        x = F.dropout(self.features(images).flatten(1), 0.25, self.training)
        return F.log_softmax(self.classifier(x), dim=1)


dtype = options().dtype
torch.manual_seed(0)
data = TensorDataset(torch.randn(8 * STEPS, 1, 12, 12), torch.randint(10, (8 * STEPS,)))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
for images, classes in DataLoader(data, 8, shuffle=True):
    optimizer.zero_grad()
    with autocast(dtype):
        loss = F.nll_loss(model(images), classes)
    loss.backward()
    optimizer.step()
