"""Forward models that wrap a user's simulator or weak form."""
