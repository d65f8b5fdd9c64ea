"""The result that every method returns, with its diagnostics."""
