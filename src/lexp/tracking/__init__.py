"""Copy cells' folders into MLflow."""
