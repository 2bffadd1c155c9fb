"""A grid search over a Keras model on scikit-learn's digits."""

import pickle

from skorch_keras_accel import KerasClassifier

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def build(input_shape, n_outputs, hidden=64):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Dense(hidden, activation="relu"),
            keras.layers.Dense(n_outputs, activation="softmax"),
        ]
    )


X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
net = KerasClassifier(build, max_epochs=20, random_state=0, verbose=0)
grid = {"kerasclassifier__lr": [1e-3, 1e-2], "kerasclassifier__module__hidden": [32, 64]}
search = GridSearchCV(make_pipeline(StandardScaler(), net), grid).fit(X, y)
search = pickle.loads(pickle.dumps(search))

print("best parameters:", search.best_params_)
print(f"cross-validated accuracy: {search.best_score_:.3f}")
print(f"test accuracy: {search.score(X_test, y_test):.3f}")
print("engine:", search.best_estimator_[-1].engine_)
