"""The model beside its baselines: metrics, figures and the report."""
