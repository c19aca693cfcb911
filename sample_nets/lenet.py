"""LeNet, with the layer sizes of Caffe's MNIST example."""

from torch import Tensor, nn


class LeNet(nn.Module):
    """Two convolutions with pooling, then two linear layers."""

    input_shape = (1, 28, 28)

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.pool2 = nn.MaxPool2d(2)
        self.hidden = nn.Linear(50 * 4 * 4, 500)
        self.relu = nn.ReLU()
        self.classifier = nn.Linear(500, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.pool2(self.conv2(self.pool1(self.conv1(images))))
        return self.classifier(self.relu(self.hidden(features.flatten(1))))
