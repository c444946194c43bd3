"""The public functions. They check their arguments and call a feature; no feature imports them."""
