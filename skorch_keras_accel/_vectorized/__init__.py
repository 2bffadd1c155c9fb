"""`vectorized`: the joblib backend, and the turns that its fits take."""
