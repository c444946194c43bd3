"""Put on the PYTHONPATH of a job, so it must hold nothing but ``sitecustomize``."""
