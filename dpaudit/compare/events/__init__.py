"""What both runs share: the hooks on the script, the callbacks that they call, and the tape with its entries."""
