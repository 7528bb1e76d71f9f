"""An encoder's embedding is the one that its own library gives."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gpytorch_baker.nn.backbone import Backbone

TOKENS = {"input_ids": torch.tensor([[5, 6, 0, 0]]), "attention_mask": torch.tensor([[1, 1, 0, 0]])}


class TakesOneDict(nn.Module):
    """As a SentenceTransformer does."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4)

    def forward(self, input, **kwargs):
        states = self.words(input["input_ids"])
        return {**input, "token_embeddings": states, "sentence_embedding": states[:, 0]}


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.mix = nn.Conv2d(3, 4, 2, 2), nn.Linear(4, 6)

    def forward(self, x):
        return self.mix(self.patches(x).movedim(1, -1))


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel])
@pytest.mark.parametrize("inputs", [TOKENS, (TOKENS,)])
def test_a_module_that_takes_one_dict(wrap, inputs):
    states = (module := TakesOneDict()).words(TOKENS["input_ids"]).detach()
    assert_close(Backbone(wrap(module))(inputs), states[:, 0], check_device=False)
    assert_close(Backbone(wrap(module), "mean")(inputs), states[:, :2].mean(1), check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["auto", "cls", "last"])
def test_left_padding_moves_no_token(pooling):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    padded = torch.tensor([[0, 0, 0, 5, 6, 7], [1, 2, 3, 4, 5, 6]])
    alone, left = (
        Backbone(model, pooling)({"input_ids": x, "attention_mask": x > 0}) for x in (padded[:1, 3:], padded)
    )
    assert_close(left[:1], alone)


def test_the_layers_tell_where_the_channels_are():
    maps, convolution, x = ChannelsLast(), nn.Conv1d(3, 5, 1), torch.randn(2, 3, 10, 10)
    assert_close(Backbone(maps)(x), maps(x).mean((1, 2)))
    assert_close(Backbone(convolution)(x[..., 0]), convolution(x[..., 0]).mean(-1))
    with pytest.raises(ValueError, match="Pass pooling="):
        Backbone(maps)(x[..., :8, :8])  # 4 x 4 x 6 may be either


def test_a_recurrent_layer_keeps_its_rows_apart_whichever_dimension_it_has_first():
    layer, x = nn.GRU(3, 4), torch.randn(2, 7, 3)
    assert_close(Backbone(layer, "last")(x), layer(x.transpose(0, 1))[1][0])


def test_a_mean_in_half_precision_does_not_overflow():
    assert_close(Backbone(nn.Identity())(torch.full((1, 1024, 3), 100.0).half()), torch.full((1, 3), 100.0))
