"""`trainer push`: a result, its card and its GGUF files, to the Hugging Face hub."""
