"""The run on one device, which takes its batches, random draws and weights from the tape."""
