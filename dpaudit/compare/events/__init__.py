"""What both runs observe of the script: its models, optimizers, loaders, operations and metrics."""
