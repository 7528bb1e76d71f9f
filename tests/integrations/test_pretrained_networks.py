"""``BatchNormExtractor.on``: pooling, structured inputs, and how often the backbone runs."""

import copy
import pickle

import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from gpytorch_baker import freeze, initialize_from_data, predict, redraw
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN, ExactDKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics, parameter_groups
from gpytorch_baker.nn.backbone import Backbone

from ..encoders import Text, counted, picture_encoder, pictures, sentences
from ..helpers import single_draws

LIKELIHOOD = SoftmaxLikelihood(num_classes=3, mixing_weights=False)


class Returning(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, *args, **kwargs):
        return self.output


def trained(backbone, x, y, steps=3, **options):
    model = DKLBN(BatchNormExtractor.on(backbone, num_features=4, num_draws=5, **options), 8, num_outputs=3)
    initialize_from_data(model, x, y, likelihood=LIKELIHOOD)
    optimizer, elbo = torch.optim.Adam(parameter_groups(model, 0.01)), VariationalELBO(LIKELIHOOD, model, len(y))
    for _ in range(steps):
        optimizer.zero_grad()
        (-elbo(model(x), y)).backward()
        optimizer.step()
    collect_statistics(model, x, batch_size=16)
    return model


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.booleans(), st.sampled_from(["mean", "cls", "last"]))
def test_pooling_ignores_padding_on_either_side(lengths, pads_left, pooling):
    states, mask = torch.randn(len(lengths), 5, 3), torch.arange(5) < torch.tensor(lengths).unsqueeze(-1)
    mask = mask.flip(1) if pads_left else mask
    own = [row[kept] for row, kept in zip(states, mask, strict=True)]
    expected = torch.stack([{"mean": row.mean(0), "cls": row[0], "last": row[-1]}[pooling] for row in own])
    table = states.where(mask.unsqueeze(-1), torch.nan).flatten(0, 1)

    class LookUp(nn.Module):
        def forward(self, *args, **keywords):
            return table[[*args, *keywords.values()][0]]

    backbone, tokens = Backbone(LookUp(), pooling), torch.arange(len(table)).view_as(mask)
    for x in [
        (tokens, mask),
        {"ids": tokens, "attention_mask": mask.long()},
        {"src": tokens, "src_key_padding_mask": ~mask},
    ]:
        assert_close(backbone(x), expected)


def test_the_output_that_is_pooled():
    states, maps, other = torch.randn(2, 5, 3), torch.randn(2, 3, 4, 4), torch.randn(2, 3)
    both, images, tokens = {"last_hidden_state": states, "pooler_output": other}, maps, torch.ones(2, 5).long()
    for output, x, pooling, expected in [
        (both, images, "auto", other),
        (both, tokens, "mean", states.mean(1)),
        (both, images, "cls", states[:, 0]),
        (both | {"text_embeds": -other}, tokens, "auto", -other),
        (both, tokens, lambda output: 2 * output["pooler_output"], 2 * other),
        ((states, other), tokens, "auto", states.mean(1)),
        ([states, maps], images, "auto", maps.mean((2, 3))),
    ]:
        assert_close(Backbone(Returning(output), pooling)(x), expected)
    network = Returning(both)
    network.pooler = nn.Linear(3, 3)  # as BERT's and ViT's have
    assert_close(Backbone(network)(tokens), states.mean(1))
    with pytest.raises(ValueError, match="padding cannot be left out"):
        Backbone(network)({"attention_mask": torch.ones(2, 9)})


def test_a_timm_classifier_gives_what_precedes_its_last_layer():
    timm = pytest.importorskip("timm")
    network, x = timm.create_model("test_vit", img_size=32).eval(), torch.randn(2, 3, 32, 32)
    found = [Backbone(network, pooling)(x) for pooling in ("auto", "mean")]
    network.reset_classifier(0)
    assert_close(found, [network(x), network.forward_features(x).mean(1)])
    swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=32, depths=(1, 1), num_heads=(1, 1), embed_dim=8)
    assert_close(Backbone(swin, "mean")(x), Backbone(swin)(x))  # its channels come last


@pytest.mark.slow
def test_hugging_face_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, intermediate_size=8, **sizes))
    x, y = sentences(40)
    model = trained(bert, transformers.BatchEncoding(x), y)
    alone = bert(x["input_ids"][:1, : x["attention_mask"][0].sum()]).last_hidden_state.mean(1)
    assert_close(model.extractor.embed(x)[:1].as_subclass(torch.Tensor), alone)
    assert predict(model, x, LIKELIHOOD).probs.shape == (40, 3)
    dino, images = transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **sizes)), torch.rand(2, 3, 28, 28)
    assert_close(Backbone(dino)(images), dino(images).last_hidden_state[:, 0])


@single_draws
@pytest.mark.parametrize("trainable", [False, True])
def test_a_prediction_runs_the_backbone_once_and_equals_a_call_under_each_draw(trainable):
    (backbone, rows), (x, y) = counted(Text()), sentences(100)
    model = trained(backbone, x, y, trainable=trainable)
    rows.clear()
    found = predict(model, x, LIKELIHOOD, batch_size=30).draw_means
    assert sum(rows) == 100 and found.std(0).min() > 0
    plain, expected = copy.deepcopy(model).eval(), []
    for _ in range(5):
        expected.append(plain(x).mean)
        redraw(plain)
    assert_close(found, torch.stack(expected), atol=1e-3, rtol=1e-3)
    for same in [
        tuple(x.values()),
        model.extractor.embed(x),
        DataLoader(StackDataset(**x, labels=y), 32),
        DataLoader(TensorDataset(*x.values(), y), 32),
        DataLoader(TensorDataset(*x.values()), 32),
    ]:
        assert_close(predict(model, same).draw_means, found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("trainable", [False, True])
def test_only_fine_tuning_moves_the_backbone_and_never_its_statistics(trainable):
    backbone, (x, y) = picture_encoder(), pictures(60)
    before = copy.deepcopy(backbone.state_dict())
    model = trained(backbone, x, y, steps=1, trainable=trainable)
    moves = {name: (value - before[name]).abs().max() for name, value in backbone.state_dict().items()}
    assert moves["1.running_mean"] == 0 and backbone.training == trainable
    assert moves["0.weight"] == pytest.approx(0.01 * 0.01 * trainable, rel=0.01)  # Adam's first step is its rate
    with torch.no_grad():
        backbone[0].weight += 1
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, x)


@single_draws
def test_the_frozen_start_of_any_sequential_runs_once():
    (early, rows), x = counted(picture_encoder().requires_grad_(False).eval()), pictures(40)[0]
    network = nn.Sequential(early, nn.ELU(inplace=True), nn.Flatten(), nn.Linear(256, 2), nn.BatchNorm1d(2))
    model = DKLBN(BatchNormExtractor(network, num_features=2, num_draws=3), 4)
    initialize_from_data(model, x, torch.randn(40))
    collect_statistics(model, x, batch_size=8)
    rows.clear()
    found = predict(model, x).draw_means
    assert rows == [40]
    for draw in found:
        assert_close(draw, model.eval()(x).mean, atol=1e-4, rtol=1e-4)
        redraw(model)


def test_a_loop_on_kept_embeddings_and_loaders():
    (backbone, rows), (x, y) = counted(Text()), sentences(90)
    model = DKLBN(BatchNormExtractor.on(backbone, num_draws=4), 8, num_outputs=3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)  # before the head knows its width
    loader = DataLoader(TensorDataset(model.extractor.embed(StackDataset(**x)), y), 30, shuffle=True)
    initialize_from_data(model, loader, likelihood=LIKELIHOOD)
    start = model.extractor.network[0].weight.clone()
    for batch, labels in 3 * list(loader):
        optimizer.zero_grad()
        (-VariationalELBO(LIKELIHOOD, model, 90)(model(batch), labels)).backward()
        optimizer.step()
    collect_statistics(model, loader)
    assert sum(rows) == 90 and not torch.equal(model.extractor.network[0].weight, start)
    assert (predict(model, x, LIKELIHOOD).probs.argmax(-1) == y).float().mean() > 0.9

    raw = DataLoader(StackDataset(**x, label=y), 30, shuffle=True)
    initialize_from_data(model, raw, likelihood=LIKELIHOOD, overwrite=True)
    collect_statistics(model, raw)
    assert (predict(model, x, LIKELIHOOD).probs.argmax(-1) == y).float().mean() > 0.9


def test_state_gradients_and_export():
    x, y = pictures(40)
    model = trained(picture_encoder(), x, y)
    expected = predict(model, x, LIKELIHOOD).probs
    fresh = DKLBN(BatchNormExtractor.on(picture_encoder(), num_features=4, num_draws=5), 8, num_outputs=3)
    fresh.load_state_dict(model.state_dict())
    for twin in (fresh, pickle.loads(pickle.dumps(model))):
        assert torch.equal(predict(twin, x, LIKELIHOOD).probs, expected)
    assert predict(model, x[:0]).mean.shape == (0, 3)
    frozen = freeze(model.double(), LIKELIHOOD)
    assert torch.autograd.gradcheck(lambda images: frozen(images)[0], x[:1].double().requires_grad_())
    graph = torch.export.export(frozen, (x[:4].double(),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_close(graph.module()(x.double()), frozen(x.double()))


def test_an_exact_gp_embeds_its_rows_once():
    (backbone, rows), (x, y) = counted(Text()), sentences(50)
    model = ExactDKLBN(x, y.float(), GaussianLikelihood(), BatchNormExtractor.on(backbone, num_draws=3))
    initialize_from_data(model, *model.train_inputs, y.float())
    ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), y.float()).backward()
    collect_statistics(model, *model.train_inputs, batch_size=16)
    new, labels = sentences(20)
    assert (predict(model, new).mean - labels).abs().mean() < 0.3 and sum(rows) == 70
    with pytest.raises(ValueError, match="cannot fine-tune"):
        ExactDKLBN(x, y.float(), GaussianLikelihood(), BatchNormExtractor.on(Text(), trainable=True))


def test_bad_input():
    extractor, x = BatchNormExtractor.on(nn.Flatten()), torch.randn(4, 3)
    extractor(x)
    for kind, message, call in [
        (TypeError, "must be a torch.nn.Module", lambda: BatchNormExtractor.on(torch.relu)),
        (ValueError, "Unknown pooling", lambda: BatchNormExtractor.on(nn.Flatten(), pooling="max")),
        (ValueError, "rest of its batch", lambda: BatchNormExtractor.on(nn.BatchNorm1d(3, track_running_stats=False))),
        (ValueError, "first ones had 3", lambda: extractor(torch.randn(4, 5))),
        (ValueError, r"lengths are \[4, 2\]", lambda: extractor((x, x[:2]))),
        (ValueError, "NaN", lambda: extractor(x * torch.nan)),
        (TypeError, "Tokenize text", lambda: extractor(["a", "b"])),
        (ValueError, "base_model", lambda: Backbone(Returning({"logits": x}))(x)),
        (ValueError, "each of 4 inputs", lambda: Backbone(Returning(x[:2]))(x)),
        (ValueError, "is for sequences", lambda: Backbone(nn.Identity(), "cls")(x.view(4, 3, 1, 1))),
    ]:
        with pytest.raises(kind, match=message):
            call()
