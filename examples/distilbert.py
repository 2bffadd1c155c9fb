"""Cross-validates DistilBERT with a new head. docs/large-models.md has the set-up."""

from skorch_keras_accel import KerasClassifier

import keras
import keras_hub
import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from tokenizers import Tokenizer

NAME = "distilbert/distilbert-base-uncased"
ADJECTIVES = {
    "praise": "great wonderful superb lovely brilliant delightful excellent charming",
    "blame": "awful terrible dreadful boring horrible dull lousy miserable",
}

tokenizer = Tokenizer.from_pretrained(NAME)
tokenizer.enable_padding(length=12)
tokenizer.enable_truncation(12)


def encode(texts):
    encoded = tokenizer.encode_batch(list(texts))
    return {
        "token_ids": np.array([each.ids for each in encoded]),
        "padding_mask": np.array([each.attention_mask for each in encoded]),
    }


def build(backbone, n_outputs, frozen):
    backbone.trainable = not frozen
    first_token = backbone(backbone.input)[:, 0]
    return keras.Model(backbone.input, keras.layers.Dense(n_outputs)(first_token))


rows = [
    (f"The {noun} was {adjective}.", label)
    for label, adjectives in ADJECTIVES.items()
    for adjective in adjectives.split()
    for noun in ("film", "meal", "hotel")
]
texts, labels = zip(*rows, strict=True)

backbone = keras_hub.models.Backbone.from_preset(f"hf://{NAME}")
net = KerasClassifier(build, module__backbone=backbone, batch_size=8, random_state=0, verbose=0)
grid = [
    {"net__module__frozen": [True], "net__lr": [1e-2], "net__max_epochs": [10]},
    {"net__module__frozen": [False], "net__lr": [3e-5], "net__max_epochs": [4]},
]
pipe = Pipeline([("encode", FunctionTransformer(encode)), ("net", net)])
results = (
    GridSearchCV(pipe, grid, cv=2, refit=False, error_score="raise").fit(texts, labels).cv_results_
)
for params, score in zip(results["params"], results["mean_test_score"], strict=True):
    print(f"frozen={params['net__module__frozen']}: accuracy {score:.2f} on unseen adjectives")
