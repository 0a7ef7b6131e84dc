"""The toolkit's functions around a loss, and its handling of users' data."""
