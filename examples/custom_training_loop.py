"""CCALoss in a custom PyTorch training loop, followed by a linear CCA of the embeddings."""

import torch

import coview
from coview.nn import MLP, CCALoss

torch.manual_seed(0)
x = 4 * torch.rand(3000, 4) - 2
y = torch.stack([x[:, 0] ** 2, (2 * x[:, 1]).sin()], dim=1) + 0.1 * torch.randn(3000, 2)

encoder_x = MLP(4, 2, hidden=(64, 32))
encoder_y = MLP(2, 2, hidden=(64, 32))
optimizer = torch.optim.Adam([*encoder_x.parameters(), *encoder_y.parameters()], lr=3e-3)
loss = CCALoss(reg=1e-4)
for _ in range(300):
    rows = torch.randint(2500, (256,))
    optimizer.zero_grad()
    loss(encoder_x(x[rows]), encoder_y(y[rows])).backward()
    optimizer.step()

# The loss determines each embedding only up to a linear map. Fit that map on the training rows only.
with torch.no_grad():
    embedding_x, embedding_y = encoder_x.eval()(x), encoder_y.eval()(y)
cca = coview.LinearCCA(2, reg=0).fit(embedding_x[:2500], embedding_y[:2500])
print("held-out correlations:", cca.correlations(embedding_x[2500:], embedding_y[2500:]).round(2))
