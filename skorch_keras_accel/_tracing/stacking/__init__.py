"""`vectorized`: a joblib backend that runs fits in greenlets and trains their nets together."""
