"""Where a run reports: MLflow and the terminal."""
