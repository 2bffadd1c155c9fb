"""The `tabm` package in a plain torch loop, at the settings of our estimators.

It is prepared as the package's example is: quantile-normalized numbers, one-hot categories and a
standardized target. It stops early and keeps its best weights, but does not average them.
"""

import copy
import math
import time
import warnings

import numpy as np
import tabm
import torch
from rtdl_num_embeddings import PiecewiseLinearEmbeddings, compute_bins
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer
from torch.nn import functional

#: The default of Keras's AdamW, which our estimators use.
WEIGHT_DECAY = 0.004


class TabM:
    """Fits a table whose text has categorical dtypes. `settings` are our estimator's parameters."""

    def __init__(self, settings, *, is_classification, n_valid):
        self.settings = settings
        self.is_classification = is_classification
        self.n_valid = n_valid

    def fit(self, table, y):
        settings = self.settings
        torch.manual_seed(settings["random_state"])
        train, valid = train_test_split(
            np.arange(len(y)),
            test_size=self.n_valid,
            stratify=y if self.is_classification else None,
            random_state=settings["random_state"],
        )
        self.scaler = make_pipeline(
            SimpleImputer(add_indicator=True),
            VarianceThreshold(),
            QuantileTransformer(n_quantiles=min(1000, len(train)), output_distribution="normal"),
        ).fit(table.iloc[train].select_dtypes(exclude="category"))
        numbers, codes = self.tensors(table)

        if self.is_classification:
            classes, labels = np.unique(y, return_inverse=True)
            targets = torch.tensor(labels)
        else:
            self.mean = y[train].mean()
            self.scale = y[train].std()
            targets = torch.tensor((y - self.mean) / self.scale, dtype=torch.float32)

        with warnings.catch_warnings(action="ignore"):  # A binary column has only one bin.
            bins = compute_bins(numbers[train], settings["n_bins"])
            embeddings = PiecewiseLinearEmbeddings(
                bins, settings["embedding_size"], activation=False, version="B"
            )
        self.model = tabm.TabM.make(
            n_num_features=numbers.shape[1],
            cat_cardinalities=[
                len(column.cat.categories) + 1
                for _, column in table.select_dtypes("category").items()
            ],
            d_out=len(classes) if self.is_classification else 1,
            num_embeddings=embeddings,
            arch_type="tabm-mini",
            k=settings["n_members"],
            n_blocks=settings["depth"],
            d_block=settings["width"],
            dropout=settings["dropout"],
        )
        self.train(numbers, codes, targets, torch.tensor(train), torch.tensor(valid))
        return self

    def train(self, numbers, codes, targets, train, valid):
        settings = self.settings
        optimizer = torch.optim.AdamW(
            self.model.parameters(), settings["lr"], weight_decay=WEIGHT_DECAY
        )
        self.epoch_seconds = []
        best_loss = math.inf
        for epoch in range(settings["max_epochs"]):
            start = time.perf_counter()
            self.model.train()
            for rows in train[torch.randperm(len(train))].split(settings["batch_size"]):
                output = self.members(numbers[rows], codes[rows]).flatten(0, 1)
                repeated = targets[rows].repeat_interleave(settings["n_members"])
                if self.is_classification:
                    loss = functional.cross_entropy(output, repeated)
                else:
                    loss = functional.mse_loss(output[:, 0], repeated)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

            predicted = self.ensemble(numbers[valid], codes[valid])
            if self.is_classification:
                loss = functional.nll_loss(predicted.clamp(min=1e-7).log(), targets[valid])
            else:
                loss = functional.mse_loss(predicted, targets[valid])
            if loss < best_loss:
                best_loss = loss
                best_epoch = epoch
                best_weights = copy.deepcopy(self.model.state_dict())
            self.epoch_seconds.append(time.perf_counter() - start)
            if epoch - best_epoch == settings["patience"]:
                break
        self.model.load_state_dict(best_weights)

    def tensors(self, table):
        numbers = self.scaler.transform(table.select_dtypes(exclude="category"))
        # pandas gives a missing value the code -1.
        codes = table.select_dtypes("category").apply(lambda column: column.cat.codes + 1)
        return torch.tensor(numbers, dtype=torch.float32), torch.tensor(codes.to_numpy(np.int64))

    def members(self, numbers, codes):
        return self.model(numbers, codes if codes.shape[1] else None)

    @torch.no_grad()
    def ensemble(self, numbers, codes):
        self.model.eval()
        size = self.settings["batch_size"]
        output = torch.cat(list(map(self.members, numbers.split(size), codes.split(size))))
        return output.softmax(-1).mean(1) if self.is_classification else output.mean((1, 2))

    def predict_proba(self, table):
        return self.ensemble(*self.tensors(table)).numpy()

    def predict(self, table):
        return self.ensemble(*self.tensors(table)).numpy() * self.scale + self.mean
