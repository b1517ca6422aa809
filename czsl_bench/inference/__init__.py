"""Uses a finished run: loading, predicting, inspecting, rescoring, packing, and exporting or importing scores."""
