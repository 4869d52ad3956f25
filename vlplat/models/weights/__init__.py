"""Reading a checkpoint's tensors: files, quantisation formats, and the decoder's layers."""
