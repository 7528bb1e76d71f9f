"""Small stand-ins for pretrained encoders, with labelled inputs whose classes they tell apart."""

import torch
from torch import nn

from gpytorch_baker._utils.batches import count_rows


class Text(nn.Module):
    """Has no batch norm, takes a mask, and returns its states as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 12), nn.Dropout(0.1), nn.Linear(12, 12))

    def forward(self, input_ids, attention_mask):
        return {"last_hidden_state": self.layers(input_ids)}


def sentences(count, num_classes=3):
    """Each class has three words of its own. The padding is random words, which mislead without the mask."""
    y, mask = torch.arange(count) % num_classes, torch.arange(12) < torch.randint(3, 7, (count, 1))
    words = 3 * y.unsqueeze(-1) + torch.randint(3, (count, 12))
    return {"input_ids": words.where(mask, torch.randint(20, (count, 1))), "attention_mask": mask.long()}, y


def picture_encoder():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh())


def pictures(count, num_classes=3):
    """Each class has a colour."""
    y, colours = torch.arange(count) % num_classes, torch.cat([torch.eye(3), 1 - torch.eye(3)])
    return colours[y].view(-1, 3, 1, 1) + 0.4 * torch.randn(count, 3, 6, 6), y


def counted(module):
    """The module, and a list that gains the number of rows in each call of it or of a copy."""
    rows = []
    module.register_forward_pre_hook(lambda _, *inputs: rows.append(count_rows(inputs)), with_kwargs=True)
    return module, rows
