"""A transformers classifier trains as it is. `make test-deepspeed` installs transformers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import torch_net
from skorch.dataset import ValidSplit

transformers = pytest.importorskip("transformers")

BATCH_SIZE = 8
TOKENS = np.random.default_rng(0).integers(1, 7, (24, 4))
MASK = np.ones_like(TOKENS)
MASK[::2, -1] = 0
X = {"input_ids": TOKENS, "attention_mask": MASK}
y = TOKENS[:, 0] % 3


def bert():
    sizes = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **no_dropout, num_labels=3, initializer_range=0.5)
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config)


def train_by_own_loss(model, n_epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(n_epochs):
        for rows in np.split(np.arange(len(y)), len(y) // BATCH_SIZE):
            inputs = {name: torch.as_tensor(values[rows]) for name, values in X.items()}
            optimizer.zero_grad()
            model(**inputs, labels=torch.as_tensor(y[rows])).loss.backward()
            optimizer.step()


def test_a_classifier_trains_and_predicts_as_by_its_own_loss():
    model = bert()
    expected = copy.deepcopy(model)
    train_by_own_loss(expected, n_epochs=2)

    net = torch_net(module=model, optimizer__momentum=0.9, batch_size=BATCH_SIZE, max_epochs=1)
    net = pickle.loads(pickle.dumps(net.fit(X, y)))
    net.partial_fit(X, y)
    torch.testing.assert_close(net.module_.state_dict(), expected.state_dict())

    inputs = {name: torch.as_tensor(values) for name, values in X.items()}
    proba = expected.eval()(**inputs).logits.softmax(dim=1).detach().numpy()
    np.testing.assert_allclose(net.predict_proba(X), proba, atol=1e-5)
    np.testing.assert_array_equal(net.predict(X), proba.argmax(axis=1))


def test_a_classifier_is_scored_on_its_validation_rows():
    net = torch_net(module=bert(), train_split=ValidSplit(3), mixed_precision="bf16").fit(X, y)
    held_out = {name: values[:8] for name, values in X.items()}
    accuracy = np.mean(net.predict(held_out) == y[:8])
    assert net.history[-1, "valid_acc"] == pytest.approx(accuracy)
