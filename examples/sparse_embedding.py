"""Trains a recommender, its embedding tables and its dense layers alike, with one `AdamW`.

torch.optim's `AdamW` refuses a sparse gradient, so such a model usually needs two optimizers and
does without weight decay in its tables. Here a step costs what its batch touches, however many
items the catalogue has. The ratings are generated from hidden tastes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchsparsefix

USERS, ITEMS, RATED_ITEMS, TAGS = 300, 100_000, 200, 50
WIDTH, TASTES, BATCH, STEPS = 16, 4, 512, 300


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH, sparse=True)
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=True)
        self.tags = nn.EmbeddingBag(TAGS, WIDTH, sparse=True)
        self.score = nn.Linear(WIDTH, 1)
        for table in (self.users, self.items, self.tags):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users: Tensor, items: Tensor, tags: Tensor) -> Tensor:
        return self.score(self.users(users) * (self.items(items) + self.tags(tags))).squeeze(1)


torch.manual_seed(0)
tastes, traits = torch.randn(USERS, TASTES), torch.randn(RATED_ITEMS, TASTES)
tags_of = torch.randint(TAGS, (RATED_ITEMS, 3))
model = Recommender()
initial = model.items.weight.detach().clone()
optimizer = torchsparsefix.optim.AdamW(model.parameters(), lr=0.03, weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(1, STEPS + 1):
    users, items = torch.randint(USERS, (BATCH,)), torch.randint(RATED_ITEMS, (BATCH,))
    ratings = (tastes[users] * traits[items]).sum(1)
    optimizer.zero_grad()
    loss = F.mse_loss(model(users, items, tags_of[items]), ratings)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    optimizer.step()
    scheduler.step()
    if step == 1 or step % 100 == 0:
        print(f"step {step:>3}  loss {loss.item():.4f}")

changed = int((model.items.weight != initial).any(1).sum())
print(f"rows that changed: {changed} of {ITEMS:,}, which are the items that were rated")
