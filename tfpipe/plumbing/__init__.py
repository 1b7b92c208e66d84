"""What any program needs: files, errors, options, processes."""
