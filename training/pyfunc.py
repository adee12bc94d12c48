"""The MLflow loader for models logged by kinoray 0.2.0, which store the module name `training.pyfunc`."""

from kinoray.inference.pyfunc import _load_pyfunc

__all__ = ["_load_pyfunc"]
