"""Between messages and token ids: templates, tokenizers and vocabularies."""
