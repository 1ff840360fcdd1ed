"""What every layer uses: errors, values, dtypes, dense views, the store and torch's internals."""
