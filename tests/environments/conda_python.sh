#!/usr/bin/env bash
# Prints conda's name for the release of $PYTHON, which is the one that the project's wheel fits.
exec "${PYTHON:-python3}" -c 'import sysconfig; print("python=" + sysconfig.get_python_version())'
