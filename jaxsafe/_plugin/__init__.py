"""The parts of `pytest --jaxsafe`. Its hooks are in `jaxsafe.pytest_plugin`."""
