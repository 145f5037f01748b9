"""One file for each pipeline: settings in; model, batches and schedule out."""
