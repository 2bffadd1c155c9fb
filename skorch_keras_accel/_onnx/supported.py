"""The steps of scikit-learn that can be exported, and with which options.

A class belongs here only with a test in tests/onnx_export that compares it on new rows. Classes
match exactly, since a subclass may compute anything. An option that is not listed must have its
default, so that one which a later scikit-learn adds is refused rather than ignored.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sklearn import (
    cluster,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    random_projection,
    svm,
    tree,
)
from sklearn.feature_extraction import text

from . import encoders, features, functions, imputers, predictors, scalers, trees, vectorizers

#: Options that only steer `fit` or the use of memory, in each listed class that has them.
FITTING = "copy copy_X max_iter n_jobs random_state tol verbose warm_start"


class Support:
    """A function that adds a step to a graph, and the options for which it is right.

    Parameters
    ----------
    convert
        The function.
    any_value
        The names of the options that may have any value, with spaces between them.
    **some_values
        The options that may have only certain values besides their default.
    """

    def __init__(
        self, convert: Callable[..., Any], any_value: str = "", **some_values: Collection[Any]
    ) -> None:
        self.convert = convert
        self.any_value = {*FITTING.split(), *any_value.split()}
        self.some_values = some_values

    def check_options(self, step: Any) -> None:
        for name, parameter in inspect.signature(type(step)).parameters.items():
            value = getattr(step, name)
            allowed = [parameter.default, *self.some_values.get(name, ())]
            if name in self.any_value or any(_is_same(value, other) for other in allowed):
                continue
            choices = " or ".join(dict.fromkeys(map(_shown, allowed)))
            raise ValueError(f"{name}={_shown(value)} is not supported. Use {choices}.")


def _is_same(value: object, other: object) -> bool:
    return value is other or (isinstance(value, str | int | float) and value == other)


def _shown(value: object) -> str:
    return getattr(value, "__name__", repr(value))


def find(table: Mapping[type, Support], step: Any) -> Callable[..., Any]:
    """Return the function that converts a step, or say why there is none."""
    if type(step) in table:
        support = table[type(step)]
        support.check_options(step)
        return support.convert
    for base in type(step).__mro__:
        if base in table:
            raise ValueError(
                f"it is a subclass of {base.__name__}, and may compute something else. Use "
                f"{base.__name__} itself."
            )
    raise ValueError(
        "the class is not supported in this place. Replace it with one that the manual lists "
        "under 'Shipping a model', or run this step outside the graph."
    )


_STANDARD = "with_mean with_std"
_ROBUST = "with_centering with_scaling quantile_range unit_variance"
_POWER_METHODS = ["box-cox"]
_FUNCTION = "validate accept_sparse check_inverse feature_names_out"
_ENCODER = "categories dtype min_frequency max_categories"
_SVD = "n_components n_oversamples power_iteration_normalizer"
_PROJECTION = "n_components density eps dense_output compute_inverse_components"
_KMEANS = "n_clusters init n_init copy_x algorithm batch_size"
_SELECTOR = Support(
    features.selected,
    "threshold score_func k percentile alpha mode param estimator prefit norm_order max_features "
    "importance_getter n_features_to_select min_features_to_select step cv scoring direction",
)
_TFIDF = "use_idf smooth_idf sublinear_tf"
_TFIDF_NORMS = ["l1", None]
_WORDS = "lowercase stop_words ngram_range max_df min_df max_features vocabulary binary dtype"
_WORD_VALUES: dict[str, Any] = {
    "strip_accents": ["unicode"],
    "token_pattern": vectorizers.TOKEN_PATTERNS,
}

#: Each function takes the step and a `Flow`, and does what `transform` does.
TRANSFORMERS: dict[type, Support] = {
    preprocessing.StandardScaler: Support(scalers.standard, _STANDARD),
    preprocessing.RobustScaler: Support(scalers.robust, _ROBUST),
    preprocessing.MinMaxScaler: Support(scalers.min_max, "feature_range clip"),
    preprocessing.MaxAbsScaler: Support(scalers.max_abs, "clip"),
    preprocessing.Normalizer: Support(scalers.normalizer, norm=["l1", "max"]),
    preprocessing.PowerTransformer: Support(scalers.power, "standardize", method=_POWER_METHODS),
    preprocessing.QuantileTransformer: Support(
        scalers.quantiles, "n_quantiles subsample", output_distribution=["normal"]
    ),
    preprocessing.FunctionTransformer: Support(
        functions.forward, f"{_FUNCTION} inverse_func inv_kw_args", func=functions.FUNCTIONS
    ),
    preprocessing.Binarizer: Support(features.binarized, "threshold"),
    preprocessing.KBinsDiscretizer: Support(
        features.binned,
        "n_bins strategy quantile_method dtype subsample",
        encode=["onehot-dense", "ordinal"],
    ),
    preprocessing.PolynomialFeatures: Support(
        features.polynomial, "degree interaction_only include_bias order"
    ),
    preprocessing.OneHotEncoder: Support(
        encoders.one_hot,
        f"{_ENCODER} drop sparse_output feature_name_combiner",
        handle_unknown=["ignore", "infrequent_if_exist", "warn"],
    ),
    preprocessing.OrdinalEncoder: Support(
        encoders.ordinal,
        f"{_ENCODER} unknown_value encoded_missing_value",
        handle_unknown=["use_encoded_value"],
    ),
    preprocessing.TargetEncoder: Support(
        encoders.target, "categories target_type smooth cv shuffle"
    ),
    impute.SimpleImputer: Support(
        imputers.imputed, "missing_values strategy fill_value add_indicator keep_empty_features"
    ),
    impute.MissingIndicator: Support(
        imputers.indicated, "missing_values features sparse error_on_new"
    ),
    decomposition.PCA: Support(
        features.principal_components, f"{_SVD} whiten svd_solver iterated_power"
    ),
    decomposition.IncrementalPCA: Support(
        features.principal_components, "n_components whiten batch_size"
    ),
    decomposition.TruncatedSVD: Support(features.projected, f"{_SVD} algorithm n_iter"),
    decomposition.FastICA: Support(
        features.independent_components,
        "n_components algorithm whiten fun fun_args w_init whiten_solver",
    ),
    random_projection.GaussianRandomProjection: Support(features.projected, _PROJECTION),
    random_projection.SparseRandomProjection: Support(features.projected, _PROJECTION),
    cluster.KMeans: Support(features.distances_to_centers, _KMEANS),
    cluster.MiniBatchKMeans: Support(features.distances_to_centers, _KMEANS),
    feature_selection.VarianceThreshold: _SELECTOR,
    feature_selection.SelectKBest: _SELECTOR,
    feature_selection.SelectPercentile: _SELECTOR,
    feature_selection.SelectFpr: _SELECTOR,
    feature_selection.SelectFdr: _SELECTOR,
    feature_selection.SelectFwe: _SELECTOR,
    feature_selection.GenericUnivariateSelect: _SELECTOR,
    feature_selection.SelectFromModel: _SELECTOR,
    feature_selection.SequentialFeatureSelector: _SELECTOR,
    feature_selection.RFE: _SELECTOR,
    feature_selection.RFECV: _SELECTOR,
    text.CountVectorizer: Support(vectorizers.word_counts, _WORDS, **_WORD_VALUES),
    text.TfidfVectorizer: Support(
        vectorizers.tfidf_of_text, f"{_WORDS} {_TFIDF}", norm=_TFIDF_NORMS, **_WORD_VALUES
    ),
    text.TfidfTransformer: Support(vectorizers.tfidf_of_counts, _TFIDF, norm=_TFIDF_NORMS),
}

#: Sums, powers and logarithms, whose last digits depend on the library that computes them.
APPROXIMATE = (
    preprocessing.Normalizer,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.FunctionTransformer,
    decomposition.PCA,
    decomposition.IncrementalPCA,
    decomposition.TruncatedSVD,
    decomposition.FastICA,
)

#: Each function takes the step and `Numbers`, and does what `inverse_transform` does.
TARGET_TRANSFORMERS: dict[type, Support] = {
    preprocessing.StandardScaler: Support(scalers.undo_standard, _STANDARD),
    preprocessing.RobustScaler: Support(scalers.undo_robust, _ROBUST),
    preprocessing.MinMaxScaler: Support(scalers.undo_min_max, "feature_range clip"),
    preprocessing.MaxAbsScaler: Support(scalers.undo_max_abs, "clip"),
    preprocessing.PowerTransformer: Support(
        scalers.undo_power, "standardize", method=_POWER_METHODS
    ),
    preprocessing.FunctionTransformer: Support(
        functions.inverse, f"{_FUNCTION} func kw_args", inverse_func=functions.FUNCTIONS
    ),
}

_LINEAR_FIT = (
    "alpha alphas C Cs class_weight cv dual fit_intercept intercept_scaling l1_ratio l1_ratios "
    "penalty positive scoring solver"
)
_LINEAR = Support(
    predictors.linear,
    f"{_LINEAR_FIT} precompute selection eps epsilon loss learning_rate eta0 early_stopping "
    "n_iter_no_change validation_fraction shuffle average power_t store_cv_results gcv_mode "
    "alpha_per_target alpha_1 alpha_2 lambda_1 lambda_2 alpha_init lambda_init compute_score",
)
_LOGISTIC = Support(predictors.logistic, f"{_LINEAR_FIT} refit use_legacy_attributes")
_PERCEPTRON = (
    "hidden_layer_sizes solver alpha batch_size learning_rate learning_rate_init shuffle momentum "
    "early_stopping validation_fraction n_iter_no_change epsilon beta_1 beta_2 power_t max_fun "
    "nesterovs_momentum"
)
_NEIGHBORS = Support(
    predictors.nearest_neighbors,
    "n_neighbors algorithm leaf_size",
    weights=["distance"],
    metric=["euclidean"],
)
_TREE = (
    "criterion splitter max_depth min_samples_split min_samples_leaf min_weight_fraction_leaf "
    "max_features max_leaf_nodes min_impurity_decrease class_weight ccp_alpha monotonic_cst"
)
_FOREST = Support(trees.forest, f"{_TREE} n_estimators bootstrap oob_score max_samples")
_BOOSTING = (
    f"{_TREE} learning_rate n_estimators subsample alpha quantile validation_fraction "
    "n_iter_no_change early_stopping scoring l2_regularization max_bins interaction_cst"
)

#: Each function takes the step and a `Flow`, and does what `predict_proba` or else `predict` does.
PREDICTORS: dict[type, Support] = {
    linear_model.LinearRegression: _LINEAR,
    linear_model.Ridge: _LINEAR,
    linear_model.RidgeCV: _LINEAR,
    linear_model.Lasso: _LINEAR,
    linear_model.LassoCV: _LINEAR,
    linear_model.ElasticNet: _LINEAR,
    linear_model.ElasticNetCV: _LINEAR,
    linear_model.BayesianRidge: _LINEAR,
    linear_model.HuberRegressor: _LINEAR,
    linear_model.SGDRegressor: _LINEAR,
    svm.LinearSVR: _LINEAR,
    svm.SVR: Support(
        predictors.support_vector_regressor,
        "gamma C epsilon cache_size shrinking",
        kernel=["linear"],
    ),
    linear_model.LogisticRegression: _LOGISTIC,
    linear_model.LogisticRegressionCV: _LOGISTIC,
    discriminant_analysis.LinearDiscriminantAnalysis: Support(
        predictors.logistic, "solver shrinkage priors n_components store_covariance"
    ),
    naive_bayes.GaussianNB: Support(predictors.gaussian_bayes, "priors var_smoothing"),
    neural_network.MLPClassifier: Support(
        predictors.perceptron_classifier, _PERCEPTRON, activation=predictors.ACTIVATIONS
    ),
    neural_network.MLPRegressor: Support(
        predictors.perceptron_regressor, _PERCEPTRON, activation=predictors.ACTIVATIONS
    ),
    cluster.KMeans: Support(predictors.nearest_center, _KMEANS),
    cluster.MiniBatchKMeans: Support(predictors.nearest_center, _KMEANS),
    neighbors.KNeighborsClassifier: _NEIGHBORS,
    neighbors.KNeighborsRegressor: _NEIGHBORS,
    tree.DecisionTreeClassifier: _FOREST,
    tree.DecisionTreeRegressor: _FOREST,
    ensemble.RandomForestClassifier: _FOREST,
    ensemble.RandomForestRegressor: _FOREST,
    ensemble.ExtraTreesClassifier: _FOREST,
    ensemble.ExtraTreesRegressor: _FOREST,
    ensemble.GradientBoostingClassifier: Support(trees.boosting, _BOOSTING),
    ensemble.GradientBoostingRegressor: Support(
        trees.boosting, _BOOSTING, loss=["absolute_error", "huber", "quantile"]
    ),
    ensemble.HistGradientBoostingClassifier: Support(trees.histogram_boosting, _BOOSTING),
    ensemble.HistGradientBoostingRegressor: Support(
        trees.histogram_boosting,
        _BOOSTING,
        loss=["absolute_error", "gamma", "poisson", "quantile"],
    ),
}
