"""The Django project of the scenario `django`: `python -m benchmarks.django_site ARGUMENTS`."""
