"""`--quantize int4`: rounding the decoder to suit a sample text, and keeping the result on disk."""
