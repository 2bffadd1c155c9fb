"""Which rows are held out for validation."""

import keras
import numpy as np
import pytest
from helpers import On, classification, classifier
from sklearn.metrics import log_loss
from skorch.callbacks import EarlyStopping, EpochScoring

X, y = classification(90)


class TestSplit:
    def held_out(self, net, labels=y, **fit_params):
        seen = []
        record = On("on_batch_end", lambda _, batch, training, **__: training or seen.append(batch))
        net.set_params(callbacks=[*(net.callbacks or []), record], max_epochs=1)
        net.partial_fit(X, labels, **fit_params)
        return [(float(x[0]), label) for batch in seen for x, label in zip(*batch, strict=True)]

    def test_auto_trains_on_all_rows_if_no_callback_needs_scores(self):
        callbacks = [EarlyStopping("train_loss"), EpochScoring("accuracy", on_train=True)]
        assert self.held_out(classifier(callbacks=callbacks)) == []

    @pytest.mark.parametrize(
        "callback", [EarlyStopping(), EpochScoring("f1_macro"), keras.callbacks.ReduceLROnPlateau()]
    )
    def test_auto_holds_out_a_seeded_stratified_fifth_if_one_does(self, callback):
        net = classifier(callbacks=[callback])
        rows = self.held_out(net)
        assert np.bincount([label for _, label in rows]).tolist() == [6, 6, 6]
        assert self.held_out(net) == rows  # partial_fit must not train on earlier validation rows.
        assert self.held_out(classifier(callbacks=[callback], random_state=1)) != rows

    def test_a_class_with_one_row_does_not_prevent_it(self):
        assert len(self.held_out(classifier(train_split=0.1), np.r_[3, y[1:]])) == 9

    def test_given_validation_data_replaces_it(self):
        net = classifier(callbacks=[EarlyStopping()])
        assert len(self.held_out(net, X_val=X[:7], y_val=y[:7])) == 7
        assert sum(net.history[-1, "batches", :, "train_batch_size"]) == 90
        weight = np.arange(7.0)
        net.fit(X, y, X_val=X[:7], y_val=y[:7], sample_weight_val=weight)
        expected = log_loss(y[:7], net.predict_proba(X[:7]), sample_weight=weight, labels=[0, 1, 2])
        assert net.history[-1, "valid_loss"] == pytest.approx(expected, rel=1e-5)
