"""The steps of scikit-learn that can be exported, and with which options.

A class belongs here only with a test in tests/onnx_export that compares it on new rows.
"""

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
    neural_network,
    preprocessing,
    random_projection,
    svm,
    tree,
)
from sklearn.feature_extraction import text
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from . import (
    encoders,
    features,
    functions,
    imputers,
    neighbors,
    predictors,
    scalers,
    trees,
    vectorizers,
)
from .options import Support

# The options that several classes share. `Support` says how to read an entry.
_STANDARD = "with_mean with_std"
_ROBUST = "with_centering with_scaling quantile_range unit_variance"
_POWER_METHODS = ["box-cox"]
_FUNCTION = "validate accept_sparse check_inverse feature_names_out"
_ENCODER = "categories dtype min_frequency max_categories"
_SVD = "n_components n_oversamples power_iteration_normalizer"
_PROJECTION = "n_components density eps dense_output compute_inverse_components"
_KMEANS = "n_clusters init n_init copy_x algorithm batch_size"
_SELECTOR = Support(
    features.selector,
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
    preprocessing.StandardScaler: Support(scalers.standard_scaler, _STANDARD),
    preprocessing.RobustScaler: Support(scalers.robust_scaler, _ROBUST),
    preprocessing.MinMaxScaler: Support(scalers.min_max_scaler, "feature_range clip"),
    preprocessing.MaxAbsScaler: Support(scalers.max_abs_scaler, "clip"),
    preprocessing.Normalizer: Support(scalers.normalizer, norm=["l1", "max"]),
    preprocessing.PowerTransformer: Support(
        scalers.power_transformer, "standardize", method=_POWER_METHODS
    ),
    preprocessing.QuantileTransformer: Support(
        scalers.quantile_transformer, "n_quantiles subsample", output_distribution=["normal"]
    ),
    preprocessing.FunctionTransformer: Support(
        functions.function_transformer,
        f"{_FUNCTION} inverse_func inv_kw_args",
        func=functions.FUNCTIONS,
    ),
    preprocessing.Binarizer: Support(features.binarizer, "threshold"),
    preprocessing.KBinsDiscretizer: Support(
        features.k_bins_discretizer,
        "n_bins strategy quantile_method dtype subsample",
        encode=["onehot-dense", "ordinal"],
    ),
    preprocessing.PolynomialFeatures: Support(
        features.polynomial_features, "degree interaction_only include_bias order"
    ),
    preprocessing.OneHotEncoder: Support(
        encoders.one_hot_encoder,
        f"{_ENCODER} drop sparse_output feature_name_combiner",
        handle_unknown=["ignore", "infrequent_if_exist", "warn"],
    ),
    preprocessing.OrdinalEncoder: Support(
        encoders.ordinal_encoder,
        f"{_ENCODER} unknown_value encoded_missing_value",
        handle_unknown=["use_encoded_value"],
    ),
    preprocessing.TargetEncoder: Support(
        encoders.target_encoder, "categories target_type smooth cv shuffle"
    ),
    impute.SimpleImputer: Support(
        imputers.simple_imputer,
        "missing_values strategy fill_value add_indicator keep_empty_features",
    ),
    impute.MissingIndicator: Support(
        imputers.missing_indicator, "missing_values features sparse error_on_new"
    ),
    decomposition.PCA: Support(features.pca, f"{_SVD} whiten svd_solver iterated_power"),
    decomposition.IncrementalPCA: Support(features.pca, "n_components whiten batch_size"),
    decomposition.TruncatedSVD: Support(features.projection, f"{_SVD} algorithm n_iter"),
    decomposition.FastICA: Support(
        features.fast_ica,
        "n_components algorithm whiten fun fun_args w_init whiten_solver",
    ),
    random_projection.GaussianRandomProjection: Support(features.projection, _PROJECTION),
    random_projection.SparseRandomProjection: Support(features.projection, _PROJECTION),
    cluster.KMeans: Support(features.k_means, _KMEANS),
    cluster.MiniBatchKMeans: Support(features.k_means, _KMEANS),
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
    text.CountVectorizer: Support(vectorizers.count_vectorizer, _WORDS, **_WORD_VALUES),
    text.TfidfVectorizer: Support(
        vectorizers.tfidf_vectorizer, f"{_WORDS} {_TFIDF}", norm=_TFIDF_NORMS, **_WORD_VALUES
    ),
    text.TfidfTransformer: Support(vectorizers.tfidf_transformer, _TFIDF, norm=_TFIDF_NORMS),
}

#: The steps that only compare, look up, count or move values, and so round nothing.
EXACT = (
    preprocessing.Binarizer,
    preprocessing.KBinsDiscretizer,
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.TargetEncoder,
    impute.SimpleImputer,
    impute.MissingIndicator,
    text.CountVectorizer,
    *(cls for cls, support in TRANSFORMERS.items() if support is _SELECTOR),
)
_EXACT_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
)


def is_exact_by_column(step: Any) -> bool:
    """Tell whether a step maps each column to one column, which the graph rounds as it does."""
    if type(step) is preprocessing.FunctionTransformer:
        return step.func in functions.EXACT
    return type(step) in _EXACT_SCALERS


#: Each function takes the step and `Numbers`, and does what `inverse_transform` does.
TARGET_TRANSFORMERS: dict[type, Support] = {
    preprocessing.StandardScaler: Support(scalers.inverse_standard_scaler, _STANDARD),
    preprocessing.RobustScaler: Support(scalers.inverse_robust_scaler, _ROBUST),
    preprocessing.MinMaxScaler: Support(scalers.inverse_min_max_scaler, "feature_range clip"),
    preprocessing.MaxAbsScaler: Support(scalers.inverse_max_abs_scaler, "clip"),
    preprocessing.PowerTransformer: Support(
        scalers.inverse_power_transformer, "standardize", method=_POWER_METHODS
    ),
    preprocessing.FunctionTransformer: Support(
        functions.inverse_function_transformer,
        f"{_FUNCTION} func kw_args",
        inverse_func=functions.FUNCTIONS,
    ),
}

_LINEAR_FIT = (
    "alpha alphas C Cs class_weight cv dual fit_intercept intercept_scaling l1_ratio l1_ratios "
    "penalty positive scoring solver"
)
_LINEAR = Support(
    predictors.linear_regressor,
    f"{_LINEAR_FIT} precompute selection eps epsilon loss learning_rate eta0 early_stopping "
    "n_iter_no_change validation_fraction shuffle average power_t store_cv_results gcv_mode "
    "alpha_per_target alpha_1 alpha_2 lambda_1 lambda_2 alpha_init lambda_init compute_score",
)
_LOGISTIC = Support(predictors.linear_classifier, f"{_LINEAR_FIT} refit use_legacy_attributes")
_MLP = (
    "hidden_layer_sizes solver alpha batch_size learning_rate learning_rate_init shuffle momentum "
    "early_stopping validation_fraction n_iter_no_change epsilon beta_1 beta_2 power_t max_fun "
    "nesterovs_momentum"
)
_NEIGHBORS = Support(
    neighbors.k_neighbors,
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
        predictors.svr,
        "gamma C epsilon cache_size shrinking",
        kernel=["linear"],
    ),
    linear_model.LogisticRegression: _LOGISTIC,
    linear_model.LogisticRegressionCV: _LOGISTIC,
    discriminant_analysis.LinearDiscriminantAnalysis: Support(
        predictors.linear_classifier, "solver shrinkage priors n_components store_covariance"
    ),
    naive_bayes.GaussianNB: Support(predictors.gaussian_nb, "priors var_smoothing"),
    neural_network.MLPClassifier: Support(
        predictors.mlp_classifier, _MLP, activation=predictors.ACTIVATIONS
    ),
    neural_network.MLPRegressor: Support(
        predictors.mlp_regressor, _MLP, activation=predictors.ACTIVATIONS
    ),
    cluster.KMeans: Support(predictors.k_means, _KMEANS),
    cluster.MiniBatchKMeans: Support(predictors.k_means, _KMEANS),
    KNeighborsClassifier: _NEIGHBORS,
    KNeighborsRegressor: _NEIGHBORS,
    tree.DecisionTreeClassifier: _FOREST,
    tree.DecisionTreeRegressor: _FOREST,
    ensemble.RandomForestClassifier: _FOREST,
    ensemble.RandomForestRegressor: _FOREST,
    ensemble.ExtraTreesClassifier: _FOREST,
    ensemble.ExtraTreesRegressor: _FOREST,
    ensemble.GradientBoostingClassifier: Support(trees.gradient_boosting, _BOOSTING),
    ensemble.GradientBoostingRegressor: Support(
        trees.gradient_boosting, _BOOSTING, loss=["absolute_error", "huber", "quantile"]
    ),
    ensemble.HistGradientBoostingClassifier: Support(trees.hist_gradient_boosting, _BOOSTING),
    ensemble.HistGradientBoostingRegressor: Support(
        trees.hist_gradient_boosting,
        _BOOSTING,
        loss=["absolute_error", "gamma", "poisson", "quantile"],
    ),
}
