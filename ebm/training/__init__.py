"""Training: one function, `fit`, behind both the command line and the estimators."""
